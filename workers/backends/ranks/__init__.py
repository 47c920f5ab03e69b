"""Tensor parallelism: a back end that is made of several others, each in a process of its own with a `Share`."""
