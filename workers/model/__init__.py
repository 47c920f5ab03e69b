"""The decoder, its weights and its kernels. Nothing outside this package imports Paddle."""

import logging
import signal
import threading
import warnings


def _import_paddle() -> None:
    """Its import takes over the root logger and SIGTERM, and warns about a tool that Regatta has no use for."""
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


_import_paddle()
