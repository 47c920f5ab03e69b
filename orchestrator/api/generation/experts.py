"""Routed experts, as vLLM's and SGLang's clients ask for them and read them. Both have zeros for a dense layer."""

import base64
import io
from collections.abc import Iterator
from functools import partial

import numpy as np

from orchestrator.api.generation.bodies import SamplingFields
from orchestrator.errors import InvalidRequest
from orchestrator.protocol import json_pieces
from orchestrator.protocol.experts import PackedExperts
from orchestrator.protocol.rollouts import Rollout

START_FIELDS = ("routed_experts_start", "routed_experts_prompt_start", "routed_experts_start_len")
_ROWS_AT_ONCE = 256


def with_routed_experts(rollout: Rollout, asked: SamplingFields, *, has_experts: bool, usually: bool) -> Rollout:
    """`usually` says whether a request that is silent gets them.

    vLLM has no field to ask with, so naming its start counts as asking. Some clients send that to any model.
    """
    if (
        asked.return_routed_experts is None
        and has_experts
        and (usually or asked.routed_experts_prompt_start is not None)
    ):
        rollout = rollout.model_copy(update={"return_routed_experts": True})
    last = len(rollout.prompt_token_ids) - 1
    starts = {name: last if start == -1 else start for name, start in asked.given(START_FIELDS).items()}
    if len(set(starts.values())) > 1:
        raise InvalidRequest(f"{' and '.join(sorted(starts))} name different positions; give one", max(starts))
    start = max(starts.values(), default=0) if rollout.return_routed_experts else 0
    return rollout.model_copy(update={"routed_experts_start": start}) if start or starts else rollout


def as_npy(experts: PackedExperts | None) -> object:
    """vLLM's form is a `.npy` file of uint8 or uint16, in base64."""
    if experts is None:
        return None
    _, layers, top_k, width = experts.shape
    dtype, header = np.dtype(f"<u{width}"), io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": (experts.num_rows, layers, top_k)}
    np.lib.format.write_array_header_1_0(header, fields)
    return json_pieces.string(partial(_in_base64, header.getvalue(), experts, dtype))


def as_int32s(experts: PackedExperts | None) -> object:
    """SGLang's form is bare int32, in base64."""
    return experts and json_pieces.string(partial(_in_base64, b"", experts, np.dtype("<i4")))


def _in_base64(data: bytes, experts: PackedExperts, dtype: np.dtype[np.integer]) -> Iterator[bytes]:
    for start in range(0, experts.num_rows, _ROWS_AT_ONCE):
        data += experts.unpack(start, start + _ROWS_AT_ONCE).clip(min=0).astype(dtype).tobytes()
        whole = len(data) - len(data) % 3  # Base64 can be cut only after a multiple of three bytes.
        yield base64.b64encode(data[:whole])
        data = data[whole:]
    yield base64.b64encode(data)
