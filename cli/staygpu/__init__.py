"""The `staygpu` command: settings, wiring and HTTP."""
