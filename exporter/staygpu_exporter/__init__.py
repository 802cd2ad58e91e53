"""Observes inference servers, and changes nothing."""
