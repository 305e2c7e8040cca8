"""Turning a Plan into a published folder: receipts, workers, staging and publishing. Nothing here knows a format."""
