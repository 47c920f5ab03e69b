"""Calls of NVIDIA's driver, through its Python bindings."""

from collections.abc import Callable
from typing import Any


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """A driver function returns a status, and then its results."""
    status, *results = function(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError(f"{function.__name__} found too little memory")
    if status.name != "CUDA_SUCCESS":
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results
