"""The sentences: advice, summaries and the permanent fix. Pure."""
