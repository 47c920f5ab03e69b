"""Where an update reads its weights."""

from pathlib import Path
from typing import NamedTuple

from orchestrator.checkpoints.hub import local_folder
from orchestrator.errors import InvalidRequest
from orchestrator.protocol.operations import UpdateWeights
from orchestrator.protocol.weights import Version
from orchestrator.settings import CoordinatorSettings
from orchestrator.store.versions import INITIAL


class CheckpointPath(NamedTuple):
    path: Path
    within: Path | None
    """The folder that all its files must be inside."""


def find_source(request: UpdateWeights, settings: CoordinatorSettings, store_root: Path) -> CheckpointPath:
    if request.upload is not None:
        folder = store_root.absolute() / "uploads" / request.upload
        return CheckpointPath(folder, folder)
    weights_dir = settings.weights_dir
    if request.model_path is not None:
        return CheckpointPath((weights_dir or Path()) / request.model_path, weights_dir)
    if weights_dir is None:
        raise InvalidRequest("model_path: required, since the fleet has no --weights-dir", "model_path")
    return CheckpointPath(weights_dir / str(request.version), weights_dir)


def source_to_reload(served: Version, settings: CoordinatorSettings) -> CheckpointPath | None:
    """Return `None` if the version came from no folder."""
    model = local_folder(settings.model)
    model = model and model.absolute()
    path = Path(served.source) if served.source else model if served.folder == INITIAL else None
    return CheckpointPath(path, None if path == model else settings.weights_dir) if path else None
