"""psync's benchmark. Start it with bench/run; docs/performance.md has the method."""
