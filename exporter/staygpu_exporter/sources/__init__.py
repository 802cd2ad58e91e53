"""All of the exporter's I/O."""
