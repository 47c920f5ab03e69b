"""Finds the model that `--model` names: a folder, or a repository on the Hugging Face hub."""

import os
from pathlib import Path

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.files import exists, open_file
from orchestrator.checkpoints.layout import ADAPTER_CONFIG, INDEX_FILE, SINGLE_FILE, indexed_shards
from orchestrator.errors import InvalidCheckpoint, StartupError

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
)
BASE_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES)
"""The files of a model that Regatta uses, apart from its weights."""


def read_base(folder: Path) -> dict[str, str]:
    """Return the text of each of the `BASE_FILES` that a folder has."""
    files = {}
    for name in BASE_FILES:
        if exists(folder / name):
            with open_file(folder / name) as file:
                try:
                    files[name] = file.readall().decode("utf-8-sig")
                except UnicodeDecodeError:
                    raise InvalidCheckpoint(f"{folder / name} is not UTF-8 text") from None
    return files


def as_path(model: str) -> Path:
    # Path.expanduser raises for an unknown ~user. Here that should just be a folder that does not exist.
    return Path(os.path.expanduser(model))  # noqa: PTH111


def local_folder(model: str) -> Path | None:
    path = as_path(model)
    return path if path.is_dir() else None


def at_revision(model: str, revision: str | None) -> str:
    """Name one branch, tag or commit of a hub model as `id@revision`. A hub id never has an `@` of its own."""
    if not revision:
        return model
    if local_folder(model):
        raise StartupError(f"--revision is for a model on the Hugging Face hub, and {model} is a folder")
    if "@" in model:
        raise StartupError(f"--model {model} names a revision already; leave out --revision")
    return f"{model}@{revision}"


def find_model(model: str, *, download: bool = True) -> Path:
    """Without `download`, a hub model is only looked for in the hub's local cache."""
    if folder := local_folder(model):
        return folder
    if as_path(model).is_file():
        raise InvalidCheckpoint("it is a file; name the folder that holds config.json and the weights")
    if model.startswith((".", "/", "~")):
        raise InvalidCheckpoint("there is no such folder")

    model, _, revision = model.partition("@")
    # An adapter's config is fetched so that weights which may be only its base are refused, as in any other folder.
    folder = _fetch(
        model, [*BASE_FILES, INDEX_FILE, ADAPTER_CONFIG, f"lora_adapter/{ADAPTER_CONFIG}"], revision or None, download
    )
    if not (folder / "config.json").exists():
        raise InvalidCheckpoint("its repository has no config.json; an adapter or a GGUF model cannot be served")
    Architecture.from_folder(folder)  # An unsupported model is refused before its weights are downloaded.
    weights = indexed_shards(folder / INDEX_FILE) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]
    # A snapshot's folder is named after its commit, so the weights match the config even if the branch moves.
    _fetch(model, [name for name in weights if name.endswith(".safetensors")] or [SINGLE_FILE], folder.name, download)
    if not (folder / weights[0]).exists():
        raise InvalidCheckpoint(f"its {weights[0]} is neither on the hub nor in the cache; a pickle is never loaded")
    return folder


def _fetch(model: str, files: list[str], revision: str | None, download: bool) -> Path:
    # The import is slow, and only the process that fills the store needs it.
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files, local_files_only=not download))
    except errors.HFValidationError:
        reason = "it is neither a folder nor a Hugging Face hub id"
    except errors.RevisionNotFoundError:
        reason = f"it has no branch, tag or commit named {revision}"
    except errors.GatedRepoError:
        reason = "it is gated; accept its terms on the Hugging Face hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        reason = "it is neither a folder nor a model on the Hugging Face hub; for a private one, set HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        reason = f"it is not a folder or in the cache, and the Hugging Face hub did not serve it ({error.__cause__})"
    except Exception as error:  # The hub's HTTP and Xet transports each raise errors of their own.
        reason = f"its download from the Hugging Face hub failed ({error})"
    raise InvalidCheckpoint(reason)
