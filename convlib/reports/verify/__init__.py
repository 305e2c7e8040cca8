"""Checking a finished output: against its own conversion.json, and against its source where that is at hand."""
