"""Time and memory of loopgrad against its peers. See docs/benchmarks.md."""
