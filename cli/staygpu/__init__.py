"""The `staygpu` command: settings, wiring and HTTP."""

VERSION = "0.3.0"
