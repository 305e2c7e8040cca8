"""The tasks come from recipes.toml, through the loader that pyproject.toml names. Tasks of your own can go here."""
