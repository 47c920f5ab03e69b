"""One log format for every role."""

import logging
import os


def configure_logging(role: str) -> None:
    level = os.environ.get("REGATTA_LOG_LEVEL", "info").upper()
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {role}[%(process)d] %(message)s", level=logging.WARNING)
    for package in ("orchestrator", "workers"):
        logging.getLogger(package).setLevel(logging.getLevelNamesMapping().get(level, logging.INFO))
    # Kombu warns about each failed connection attempt. The roles say once that Redis is away.
    logging.getLogger("kombu").setLevel(logging.ERROR)
