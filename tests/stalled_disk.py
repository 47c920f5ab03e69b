"""`python -m tests.stalled_disk ARGUMENTS` runs `regatta` on a disk that can stall.

Opening a safetensors file or an SQLite file blocks for as long as a file named `stalled` lies beside it.
"""

import os
import sys
import time
from pathlib import Path

from orchestrator.cli import main


def _stall(event, arguments):
    is_open = event == "open" and isinstance(arguments[0], str | Path)
    if event == "sqlite3.connect" or (is_open and str(arguments[0]).endswith(".safetensors")):
        while os.access(Path(arguments[0]).with_name("stalled"), os.F_OK):
            time.sleep(0.02)


if __name__ == "__main__":
    sys.addaudithook(_stall)
    main()
