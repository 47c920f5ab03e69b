"""`python -m tests.stalled_disk ARGUMENTS` runs `regatta` on a disk that can stall.

Opening a safetensors file, an SQLite file or a new fleet state blocks for as long as a file named `stalled` lies beside
it. The name of the thread that blocks is written to standard error.
"""

import os
import re
import sys
import threading
import time
from pathlib import Path

from orchestrator.cli import main


def _stall(event, arguments):
    is_open = event == "open" and isinstance(arguments[0], str | Path)
    if event == "sqlite3.connect" or (is_open and re.search(r"\.safetensors$|/state/.*partial$", str(arguments[0]))):
        switch = Path(str(arguments[0]).removeprefix("file://")).with_name("stalled")
        if os.access(switch, os.F_OK):
            print(threading.current_thread().name, "is stalled", file=sys.stderr, flush=True)
        while os.access(switch, os.F_OK):
            time.sleep(0.02)


if __name__ == "__main__":
    sys.addaudithook(_stall)
    main()
