"""Decides when a restart is the cure, and carries it out."""
