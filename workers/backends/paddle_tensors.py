"""Paddle, and its tensors. Every other module takes `paddle` from here, so that its import has no side effects."""

import logging
import signal
import threading
import warnings
from typing import Any

import numpy as np

Tensor = Any
"""A `paddle.Tensor`."""


def _import_paddle() -> Any:
    """Paddle's import takes over the root logger and SIGTERM, and warns that ccache is missing. This undoes that."""
    handlers, level = list(logging.root.handlers), logging.root.level
    on_terminate = signal.getsignal(signal.SIGTERM)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="No ccache found")
        import paddle
    logging.root.handlers[:] = handlers
    logging.root.setLevel(level)
    paddle.disable_signal_handler()
    if on_terminate is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)
    return paddle


paddle = _import_paddle()


def as_tensor(array: np.ndarray) -> Tensor:
    """A tensor over the array's own memory, which it keeps alive.

    `from_dlpack` is not used, because it deadlocks with another thread that is freeing such a tensor's mapping.
    """
    shared = array.view(np.uint16) if array.dtype.name == "bfloat16" else array  # Paddle reads uint16 as bfloat16.
    return paddle.base.core.eager.Tensor(value=shared, place=paddle.CPUPlace(), zero_copy=True)
