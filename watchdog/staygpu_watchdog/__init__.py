"""Picks the remedy for a fault, and carries it out: the guard, a move, a kill, a start or a restart."""
