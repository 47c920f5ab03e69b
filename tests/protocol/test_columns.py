"""A new output for each token is one row of the table of columns."""

from dataclasses import make_dataclass

import numpy as np
import pytest

from orchestrator.client import batch
from orchestrator.protocol import episodes, trajectories
from orchestrator.protocol.columns import COLUMNS, Column, asked_in
from orchestrator.protocol.continuation import AbortedResult
from orchestrator.protocol.episode_settings import EpisodeSettings
from orchestrator.protocol.log_format import LogWriter, Origin, Rows
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.rollouts import Rollout
from orchestrator.protocol.tokens import Tokens
from tests.logs import as_lists

EXPERTS = np.arange(4 * 3 * 2).reshape(4, 3, 2)
"""Four tokens, each with two experts in each of three layers. Samples 0 and 1 draw them in turn."""


class RoutedRollout(Rollout):
    return_experts: bool = False


ROLLOUT = RoutedRollout(prompt_token_ids=[9], n=2, return_experts=True)


@pytest.fixture
def segments(monkeypatch):
    column = Column("experts", np.dtype("<i2"), 2, "return_experts", is_always_listed=False, pad_as=np.int16, blank=-1)
    monkeypatch.setitem(COLUMNS, column.name, column)
    monkeypatch.setattr(batch, "Batch", make_dataclass("Batch", ["experts"], bases=(batch.Batch,), frozen=True))
    tokens = Tokens({"token_ids": np.arange(4), "logprobs": -np.ones(4), "experts": EXPERTS})
    rows, writer, plain = Rows(tokens, [0, 1, 0, 1]), LogWriter(asked_in(ROLLOUT)), LogWriter()
    for log in (writer, plain):
        log.add(Origin("0", 0), rows, 0, 2)
        log.add(Origin("1", 1), rows, 2, 4)
    assert "experts" not in read(plain.take())[0].tokens.columns
    return [segment._replace(finish_reason="abort") for segment in read(writer.take())]


def read(entries):
    log = LogReader(2)
    log.feed(entries)
    return list(log.take().values())


def test_a_new_column_reaches_a_result_its_continuation_and_pad(segments):
    samples = [as_lists(segment.to_json(["experts"])) for segment in segments]
    assert [sample["experts"] for sample in samples] == [EXPERTS[::2].tolist(), EXPERTS[1::2].tolist()]
    continued = read(AbortedResult.check({"samples": samples, "continuation": {}}).entries(ROLLOUT, 100, 1))
    assert [as_lists(one.to_json(["experts"])) | {"finish_reason": "abort"} for one in continued] == samples
    padded = batch.pad([{"prompt_token_ids": [9], "samples": samples}]).experts
    assert (padded[:, 0] == -1).all() and padded[:, 1:].tolist() == [sample["experts"] for sample in samples]


def test_a_new_column_reaches_a_trajectory(segments):
    episode = episodes.Episode("any", EpisodeSettings(policy_id=""))
    opening = episodes.Opening(None, "history", 0, "", "", [], np.array([9]))
    drawn = episodes.Drawn(segments[0].weight_versions, "abort", None, 0, segments[0].tokens)
    episode.feed(0, [episodes.pack("turn", part) for part in (opening, drawn, episodes.Answer("", 0, "", ""))])
    (path,) = trajectories.paths(episode)
    trajectory = path.to_json(np.ndarray.tolist)
    assert trajectory["experts"] == [[[-1, -1]] * 3, *EXPERTS[::2].tolist()]
    assert batch.pad([trajectory]).experts[0].tolist() == trajectory["experts"]


def test_pad_needs_a_log_probability_for_each_token_and_ignores_gaps_in_other_columns():
    sample = {"token_ids": [1, 2], "weight_versions": [], "finish_reason": "stop", "top_logprobs": None}
    empty = sample | {"token_ids": [], "logprobs": [], "sampling_mask": []}

    def padded(**columns):
        return batch.pad([{"prompt_token_ids": [9], "samples": [empty, sample | columns]}])

    assert padded(logprobs=[-1.0, -2.0], sampling_mask=None).logprobs.tolist() == [[0, 0, 0], [0, -1, -2]]
    with pytest.raises(KeyError, match="logprobs"):
        padded()
    with pytest.raises(ValueError, match="broadcast"):
        padded(logprobs=[])
