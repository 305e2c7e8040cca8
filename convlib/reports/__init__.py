"""Reports on models and outputs: inspect and verify."""
