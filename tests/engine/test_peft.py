"""Adapters of mixtures and hybrids, against the log-probabilities that PEFT gave in float32."""

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import Architecture
from tests.engine.driving import load_adapter, start
from tests.engine.test_transformers import ADAPTED, check_cases
from tests.tiny import FAMILY_OPTIONS, read_adapter, save_adapter, tiny_adapter, write_tiny_adapter, write_tiny_model


@pytest.mark.parametrize("family", FAMILY_OPTIONS)
def test_two_adapters_and_the_base_in_one_batch(family, kernels, tmp_path):
    reference = ADAPTED[family]
    base = write_tiny_model(tmp_path / "base", **reference["tiny"])
    engine = start(base, kernels=kernels, num_kv_blocks=32)
    for lane, entry in reference["lanes"].items():
        if lane:
            adapter = load_adapter(engine, write_tiny_adapter(tmp_path / lane, base, **entry["adapter"]))
            engine.assign(lane, engine.lanes[""].weights, adapter, lane, 0, keep_kv=False)
    cases = [case | {"lane": lane or None} for lane, entry in reference["lanes"].items() for case in entry["cases"]]
    check_cases(engine, cases)
    assert engine.stats().peak_running == len(cases)


@pytest.mark.parametrize(
    ("family", "lane"),
    [
        (family, lane)
        for family in FAMILY_OPTIONS
        for lane, entry in ADAPTED[family]["lanes"].items()
        if "saved" in entry
    ],
)
def test_the_config_that_peft_saves_means_what_it_was_given(family, lane, tmp_path):
    entry, base = ADAPTED[family]["lanes"][lane], write_tiny_model(tmp_path / "base", **ADAPTED[family]["tiny"])
    config, tensors = tiny_adapter(base, **entry["adapter"])
    given, saved = (
        dict(read_adapter(save_adapter(tmp_path / lane, each, tensors), Architecture.from_folder(base)))
        for each in (config, config | entry["saved"])
    )
    np.testing.assert_equal(saved, given)
