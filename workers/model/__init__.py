"""The decoder, its weights and its kernels. Nothing outside this package imports Paddle."""

import logging
import warnings


def _import_paddle() -> None:
    """Its import takes over the root logger, and warns about a compiler cache that Regatta has no use for."""
    handlers, level = list(logging.root.handlers), logging.root.level
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="No ccache found")
        import paddle  # noqa: F401
    logging.root.handlers[:] = handlers
    logging.root.setLevel(level)


_import_paddle()
