import json
import pickle

import numpy as np
import pytest

from orchestrator.errors import InvalidRequest
from orchestrator.protocol import json_pieces
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.validation import MAX_JSON_ITEMS, check_json_size


@pytest.mark.parametrize("length", [1, 200_000])
@pytest.mark.parametrize("kind", [list, tuple, np.array])
def test_a_prompt_is_packed_and_reads_as_its_list(kind, length):
    ids = list(range(2**31 - length, 2**31))
    rollout = pickle.loads(pickle.dumps(Rollout.parse({"prompt_token_ids": kind(ids)})))
    packed = rollout.prompt_token_ids
    assert memoryview(packed).nbytes == 4 * length and rollout.keywords()["prompt_token_ids"] is packed
    assert json.loads(b"".join(json_pieces.encode([packed]))) == [ids]
    assert json.loads(json.dumps(rollout.model_dump()))["prompt_token_ids"] == ids


@pytest.mark.parametrize(
    ("ids", "fault"),
    [
        ([], "at least 1"),
        (np.array([], int), "at least 1"),
        ([1] * 100_000 + [-1], r"\[100000\]"),
        ([1, True], r"\[1\]"),
        (np.array([1.5]), r"\[0\]"),
        ([2**31], "outside the vocabulary"),
        (np.array([2**32 + 5]), "outside the vocabulary"),
        (np.array([-1]), "outside the vocabulary"),
    ],
)
def test_a_bad_id_is_refused(ids, fault):
    with pytest.raises(InvalidRequest, match=f"^prompt_token_ids.*{fault}"):
        Rollout.parse({"prompt_token_ids": ids})


def test_only_what_is_outside_strings_counts_towards_the_size_of_json():
    items = ['{["\\' * MAX_JSON_ITEMS, *["\\"] * (MAX_JSON_ITEMS - 2)]
    check_json_size(json.dumps(items).encode(), "it")
    with pytest.raises(InvalidRequest, match="it has more than"):
        check_json_size(json.dumps([*items, {}]).encode(), "it")
