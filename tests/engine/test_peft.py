"""The configs that PEFT saved for adapters of mixtures and hybrids."""

import numpy as np
import pytest

from orchestrator.checkpoints.architecture import Architecture
from tests.engine.test_transformers import ADAPTED
from tests.tiny import FAMILY_OPTIONS, read_adapter, save_adapter, tiny_adapter, write_tiny_model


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
