"""Users' text stays text in every log."""

import subprocess
import sys

from tests.stack import ROOT, until

FORGERY = "x\nFORGED\rFORGED\u2028FORGED\x85FORGED\x1b[2J\x9b2J"
ESCAPED = r"x\nFORGED\rFORGED\u2028FORGED\x85FORGED\x1b[2J\x9b2J"

_PROGRAM = f"""
import logging, threading, warnings
from orchestrator.logs import configure_logging

def fail():
    try:
        raise KeyError("cause")
    except KeyError as error:
        raise ValueError({FORGERY!r}) from error

configure_logging("test")
library = logging.getLogger("library")
library.addHandler(logging.StreamHandler())
library.propagate = False
library.warning("%s", {FORGERY!r})
try:
    fail()
except ValueError:
    library.exception("it failed")
warnings.warn({FORGERY!r})
thread = threading.Thread(target=fail)
thread.start()
thread.join()
fail()
"""


def assert_not_forged(log):
    assert all(line.isprintable() and not line.strip().startswith("FORGED") for line in log.split("\n"))


def test_messages_tracebacks_and_warnings_are_escaped():
    done = subprocess.run([sys.executable, "-c", _PROGRAM], cwd=ROOT, capture_output=True)
    log = done.stderr.decode()
    assert_not_forged(log)
    assert done.returncode == 1 and log.count(ESCAPED) == 5
    assert log.count('\n    File "<string>", line 9, in fail\n') == 3


def test_a_model_path_forges_no_line(http, fleet):
    assert http.post("/v1/update_weights", json={"model_path": f"/{FORGERY}"}).status_code == 400
    until(lambda: "FORGED" in fleet.coordinator.log())
    assert_not_forged(fleet.coordinator.log_path.read_bytes().decode())
