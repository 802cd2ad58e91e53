"""The host's processes."""
