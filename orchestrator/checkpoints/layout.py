"""Which files of a checkpoint hold its weights."""

import re
from contextlib import suppress
from pathlib import Path

from orchestrator.checkpoints.files import confine, exists, read_json
from orchestrator.errors import InvalidCheckpoint

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pdparams", ".distcp")
NOT_A_MODEL = "holds a LoRA adapter, not a whole model; serve its base model, and publish the adapter as an update"

NUMBERED_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})\.safetensors")
_ADAPTER_FOLDER = re.compile(r"lora|adapter|peft", re.IGNORECASE)
_VERL_ADAPTERS = ("lora_adapter", "lora_adapters")
_TRAINING_STATE = re.compile(r"\.|optim|scheduler|scaler|rng_state|random_state|master_weights|adapter_model")


def weight_files(source: Path, within: Path | None = None, *, merged: bool = False) -> list[Path]:
    """List the weight files of `source`, which is a folder or one file. A listed file may not exist.

    `merged` is the caller's promise that the weights include any adapter that lies beside them.
    """
    try:
        names = _names(source, within)
    except NotADirectoryError:
        if source.name == SINGLE_FILE and not merged:
            with suppress(OSError):  # A folder that cannot be listed may still have files that can be read.
                _refuse_adapter_beside(source.parent, _names(source.parent, within))
        return [source]
    except FileNotFoundError:
        raise InvalidCheckpoint(f"{source} does not exist") from None
    except OSError as error:
        raise InvalidCheckpoint(f"{source} cannot be read: {error.strerror}") from None

    if not merged and _has_weights(names):
        _refuse_adapter_beside(source, names)
    if INDEX_FILE not in names:
        return [source / name for name in _choose_without_index(source, names)]
    shards = indexed_shards(source / INDEX_FILE, within)
    if SINGLE_FILE in names and SINGLE_FILE not in shards:
        raise InvalidCheckpoint(
            f"{source} is ambiguous: it has {SINGLE_FILE}, and {INDEX_FILE} names other files; delete the stale one"
        )
    return [source / name for name in shards]


def adapter_folder(source: Path, within: Path | None = None) -> Path | None:
    """Return the PEFT folder that `source` is, or is the file of. A folder that also has whole weights is not one."""
    try:
        names = _names(source, within)
    except OSError:
        is_its_file = source.name == ADAPTER_FILE and exists(confine(source.parent, within) / ADAPTER_CONFIG)
        return source.parent if is_its_file else None
    return source if _has_adapter(names) and not _has_weights(names) else None


def indexed_shards(index: Path, within: Path | None = None) -> list[str]:
    weight_map = read_json(index, within).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or any(type(name) is not str for name in weight_map.values()):
        raise InvalidCheckpoint(f"{index} has no weight_map from tensor names to files")
    return sorted(set(weight_map.values()))


def _choose_without_index(folder: Path, names: list[str]) -> list[str]:
    """Pick the weight files from the `names` in a folder."""
    if SINGLE_FILE in names:
        return [SINGLE_FILE]
    candidates = _candidates(names)
    if not candidates:
        raise InvalidCheckpoint(f"{folder} {_why_no_weights(names)}")

    numbered = [match for name in candidates if (match := NUMBERED_SHARD.fullmatch(name))]
    if len(numbered) == len(candidates) and len({(match["stem"], match["total"]) for match in numbered}) == 1:
        total = numbered[0]["total"]
        if len(numbered) < int(total):
            absent = min(set(range(1, int(total) + 1)) - {int(match["number"]) for match in numbered})
            name = f"{numbered[0]['stem']}-{absent:0{len(numbered[0]['number'])}}-of-{total}.safetensors"
            raise InvalidCheckpoint(f"{folder} lacks the shard {name}; it may be half-written")
    elif len(candidates) > 1:
        raise InvalidCheckpoint(
            f"{folder} is ambiguous: it has {', '.join(candidates[:4])} and no {INDEX_FILE}; name the file to use"
        )
    return candidates


def _names(folder: Path, within: Path | None) -> list[str]:
    return sorted(entry.name for entry in confine(folder, within).iterdir())


def _candidates(names: list[str]) -> list[str]:
    return [name for name in names if name.endswith(".safetensors") and not _TRAINING_STATE.match(name)]


def _has_weights(names: list[str]) -> bool:
    return INDEX_FILE in names or bool(_candidates(names))


def _refuse_adapter_beside(folder: Path, names: list[str]) -> None:
    if adapter := _adapter_beside(folder, names):
        raise InvalidCheckpoint(
            f"{folder} has whole weights and also an adapter, {adapter}, so the weights may be only its untrained "
            "base; publish the adapter by that path, or if the weights include it, remove it or publish with merged"
        )


def _adapter_beside(source: Path, names: list[str]) -> Path | None:
    """verl's model merger writes the base's weights, and leaves what was trained in a folder beside them."""
    if _has_adapter(names):
        return source / ADAPTER_FILE
    for name in filter(_ADAPTER_FOLDER.search, names):
        if name in _VERL_ADAPTERS or exists(source / name / ADAPTER_CONFIG):
            return source / name
    return None


def _has_adapter(names: list[str]) -> bool:
    return any(name.startswith(("adapter_config.", "adapter_model.")) for name in names)


def _why_no_weights(names: list[str]) -> str:
    if _has_adapter(names):
        return NOT_A_MODEL
    pickles = [
        name
        for name in names
        if name.endswith(PICKLE_SUFFIXES) and not _TRAINING_STATE.match(name) and name != "training_args.bin"
    ]
    if pickles:
        return f"has only a pickle ({pickles[0]}), which is never loaded; save the weights as safetensors"
    return "has no .safetensors weights; it may be half-written"
