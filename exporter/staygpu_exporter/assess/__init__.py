"""From what was observed to placement, faults and a state. Pure."""
