"""Every goal and feature, beside its peer by `python -m benchmarks`. docs/figures.md has the method."""
