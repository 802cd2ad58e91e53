"""From the facts of one log to its loads and logged faults. Pure."""
