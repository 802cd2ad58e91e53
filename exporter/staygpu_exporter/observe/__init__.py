"""The readings of one run, folded. Pure."""
