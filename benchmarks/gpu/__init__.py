"""Measures the cuda back end on a GPU. docs/how-to/gpu.md lists the few packages that it needs."""
