"""The measurements behind docs/performance.md. Run one as `python -m benchmarks.NAME`."""
