"""How the model was last served, so that an export needs nothing but the store.

served.json   the --served-model-name and the --chat-template of the last leader
"""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from orchestrator.protocol.weights import Record
from orchestrator.store.files import write_whole

_FILE = "served.json"


class Served(Record):
    name: str
    chat_template: str | None = None

    @classmethod
    def load(cls, store_root: Path) -> Self | None:
        with suppress(FileNotFoundError, ValidationError):
            return cls.model_validate_json((store_root / _FILE).read_bytes())
        return None

    def save(self, store_root: Path) -> None:
        if self != self.load(store_root):
            write_whole(store_root / _FILE, [self.model_dump_json().encode()])
