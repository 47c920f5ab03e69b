"""Measurements, as ratios within one run. docs/reference/performance.md has the method and the figures."""
