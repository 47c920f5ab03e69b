"""Stands in for the receiver's rank where only the order of calls matters. It connects nowhere and writes zeros."""

import json
import sys
from pathlib import Path

for command in map(json.loads, sys.stdin):
    if command["do"] == "join":
        is_silent = command["name"] == "silent"
    elif is_silent:
        continue
    else:
        (path := Path(command["path"])).parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            ends = [place + size for _, pieces in command["broadcasts"] for _, size, place in pieces]
            file.truncate(max([file.tell(), *ends]))
    print(json.dumps({"result": "gloo"}), flush=True)
