"""One plugin for each target, written against the same API as any other plugin."""
