"""The benchmarks. `make bench` runs them; docs/benchmarks.md says how they measure."""
