"""Records the files of each checkpoint folder at its last ingest, to detect a save that is still under way.

saves/<SHA-256 of the folder's path>
"""

from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from orchestrator.checkpoints.files import exists, read_json
from orchestrator.checkpoints.saves import SAVE_FILE, Save
from orchestrator.errors import InvalidCheckpoint, InvalidRequest
from orchestrator.store.files import hashed_path, write_whole


class Saves:
    def __init__(self, store_root: Path) -> None:
        self._root = store_root / "saves"

    def check(self, save: Save) -> None:
        """Refuse a folder that has been saved again only in part."""
        with suppress(FileNotFoundError):
            save.check_follows(Save.model_validate_json(hashed_path(self._root, save.folder).read_bytes()))

    def remember(self, save: Save) -> None:
        write_whole(hashed_path(self._root, save.folder), [save.model_dump_json().encode()])


def uploaded_save(upload: Path) -> Save | None:
    """Return what an upload says of the folder that it was made from, if anything."""
    try:
        return Save.model_validate(read_json(upload / SAVE_FILE)) if exists(upload / SAVE_FILE) else None
    except ValidationError as error:
        raise InvalidCheckpoint(f"{SAVE_FILE}: {InvalidRequest.from_validation(error)}") from None
