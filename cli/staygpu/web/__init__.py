"""What HTTP serves. It is read-only, and never waits on a source."""
