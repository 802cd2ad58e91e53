"""From bytes to lines to facts, and from facts to the story of a run. No I/O."""
