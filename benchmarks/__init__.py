"""`make bench` and `make soak`. Both run in the lab, and docs/performance.md has their figures."""
