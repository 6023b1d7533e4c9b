"""Times a workload on turbine_te and its peers. See `docs/performance.md`."""
