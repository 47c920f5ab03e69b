"""Decides which tokens each step computes. Integers only: no tensors, I/O, clocks or locks."""
