"""The byte layouts of files. Nothing here knows a model."""
