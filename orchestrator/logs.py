"""The roles' logging. Control characters are escaped, so that a user's text cannot forge a line of the log."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger(__name__)


def printable(text: object) -> str:
    """Write line breaks, terminal escapes and other control characters as Python's escape sequences."""
    plain = str(text)
    return plain if plain.isprintable() else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in plain)


def _traceback_lines(exc_info: Any) -> Iterator[str]:
    """Yield a traceback's lines, indented. Only frames keep their line breaks, since messages may quote a user."""
    for part in traceback.format_exception(*exc_info):
        lines = part.strip("\n").split("\n") if part.startswith('  File "') else [part.strip("\n")]
        yield from (f"  {printable(line)}" for line in lines)


class _Record(logging.LogRecord):
    """Escaping in the record, and not in a formatter, also covers the handlers that libraries install."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.exc_info:
            self.exc_text = "\n".join(_traceback_lines(self.exc_info))

    def getMessage(self) -> str:
        return printable(super().getMessage())


def _log_uncaught(*exc_info: Any) -> None:
    if not issubclass(exc_info[0], SystemExit):
        logger.error("%s failed", threading.current_thread().name, exc_info=exc_info)


def configure_logging(role: str) -> None:
    """Give every role the same log format, at the level that REGATTA_LOG_LEVEL names."""
    level = os.environ.get("REGATTA_LOG_LEVEL", "info").upper()
    logging.setLogRecordFactory(_Record)
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {role}[%(process)d] %(message)s", level=logging.WARNING)
    for package in ("orchestrator", "workers"):
        logging.getLogger(package).setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))
    # Kombu warns about each failed connection attempt. The roles already log each Redis outage once.
    logging.getLogger("kombu").setLevel(logging.ERROR)
    # Python would write warnings and uncaught exceptions straight to stderr.
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda raised: _log_uncaught(*raised[:3])
