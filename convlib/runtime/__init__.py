"""Running a model that is larger than memory, one tensor at a time."""
