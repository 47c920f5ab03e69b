"""Exports from a store alone: of every format that was released, and of every family's adapters."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import Architecture
from orchestrator.checkpoints.families import FAMILIES, text_model_config
from orchestrator.export.adapter_files import adapter_files
from orchestrator.export.folder import write_folder
from orchestrator.export.source import StoreSource
from orchestrator.export.stored import StoredTensors
from orchestrator.protocol.catalog import ExportRequest
from orchestrator.store.journal import Journal
from orchestrator.store.labels import own_versions
from orchestrator.store.versions import VersionStore
from tests.export.agreement import adapter_configs, tiny_model
from tests.export.test_export import content
from tests.tiny import read_adapter, read_tensors, write_tiny_adapter

STORES = sorted((Path(__file__).parents[1] / "releases").glob("*/store"))


@pytest.mark.parametrize("recorded", STORES, ids=lambda path: path.parent.name)
def test_every_version_of_every_format_is_exported_and_the_store_stays_as_it_was(recorded, tmp_path):
    store = VersionStore(shutil.copytree(recorded, tmp_path / "store"))
    policies = Journal(store.root).load().policies
    versions = {(name, *one.name): one for name, policy in policies.items() for one in own_versions(policy)}
    for number, ((name, label, run), version) in enumerate(versions.items()):
        request, folder = ExportRequest(policy=name or None, version=label, run=run), tmp_path / str(number)
        assert write_folder(folder, StoreSource(store).files(request), print)["checksum"] == version.checksum
        read = read_adapter if version.rank else read_tensors
        np.testing.assert_equal(dict(read(folder, store.architecture)), dict(store.reader(version).arrays()))
        assert {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"} <= set(content(folder))
    assert len(versions) > 1 and content(store.root) == content(recorded)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_familys_config_and_adapters_are_read_back_as_they_were_stored(family, tmp_path):
    model, store = tiny_model(tmp_path / "model", family), VersionStore(tmp_path / "store")
    store.initialise(str(model))
    config = text_model_config(json.loads((model / "config.json").read_text()))
    assert Architecture.from_config(config) == store.architecture and "text_config" not in config
    for kind, options in adapter_configs(store.architecture).items():
        reader = store.reader(store.ingest(write_tiny_adapter(tmp_path / kind, model, **options), kind))
        (folder := tmp_path / f"{kind} again").mkdir()
        for file in adapter_files(StoredTensors(reader), store.architecture, None):
            (folder / file.name).write_bytes(b"".join(map(bytes, file.pieces)))
        np.testing.assert_equal(dict(read_adapter(folder, store.architecture)), dict(reader.arrays()))
