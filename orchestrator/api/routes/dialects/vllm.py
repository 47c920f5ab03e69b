"""vLLM's routes for reinforcement learning, as prime-rl and TRL call them."""

from contextlib import suppress
from itertools import starmap

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, ConfigDict, Field

from orchestrator.api.generation import places
from orchestrator.api.generation.bodies import VllmBody, with_outer
from orchestrator.api.generation.choices import Choices
from orchestrator.api.generation.deltas import Delta
from orchestrator.api.generation.fields import parse_rollout
from orchestrator.api.generation.logprobs import by_token, scored_rows
from orchestrator.api.generation.models import ServedModel, served_model
from orchestrator.api.generation.request import generate
from orchestrator.api.http.bodies import Json
from orchestrator.api.http.context import Context, Services
from orchestrator.api.http.dispatch import PolicyQuery, fleet_status, is_paused
from orchestrator.api.http.replies import reply
from orchestrator.api.http.schemas import InQuery, takes
from orchestrator.api.routes.dialects import receiving
from orchestrator.api.routes.dialects.refusals import NO_CHECKER, NO_TRANSFER, refuse
from orchestrator.api.routes.dialects.steps import Control, Scoped
from orchestrator.api.routes.load import Load
from orchestrator.checkpoints.adapter_config import MAX_RANK
from orchestrator.client import Client
from orchestrator.errors import InvalidRequest, Unavailable
from orchestrator.protocol import operations
from orchestrator.protocol.log_reader import LogReader
from orchestrator.protocol.policies import MAX_LANES
from orchestrator.protocol.rollouts import MAX_MASK_IDS, Rollout
from orchestrator.protocol.tokens import Tokens

VLLM_VERSION = "0.35.0"
"""The release of vLLM that these routes follow. Trainers decide by it which routes to call."""

router = APIRouter()


class _Pause(Scoped):
    mode: operations.PauseMode = "abort"
    """`abort` ends the rollouts, `keep` freezes them, and `wait` lets those that have begun finish."""
    clear_cache: bool = True
    """False, with mode `keep`, lets running rollouts keep their KV through the next update."""
    wait_for_inflight_requests: bool = False
    """Older releases of vLLM use this field for mode `wait`."""


class _Abort(Scoped):
    # A body without ids aborts every request, so a misspelt field must be refused and not ignored.
    model_config = ConfigDict(extra="forbid")

    request_ids: list[str] | None = Field(default=None, validation_alias=AliasChoices("request_ids", "req_ids"))
    """The ids of the requests to abort."""
    abort_all: bool | None = None
    """Aborts every rollout. That is the default if no id is given."""


def _scored(token: int, logprob: float, rank: int | None) -> Json:
    return {"token": f"token_id:{token}", "token_id": token, "logprob": logprob, "rank": rank}


def _entries(tokens: Tokens) -> list[Json]:
    """As in vLLM, the drawn token takes the first of the top places. Its rank is not computed beyond them."""
    width = max(tokens.width, 1)

    def entry(token: int, logprob: float, top: tuple[list[int], list[float]]) -> Json:
        ranked = {one: _scored(one, score, rank) for rank, (one, score) in enumerate(zip(*top, strict=True), 1)}
        drawn = ranked.pop(token, None) or _scored(token, logprob, None)
        return drawn | {"top_logprobs": [drawn, *ranked.values()][:width]}

    return list(starmap(entry, scored_rows(tokens)))


def _with_unasked_masks(client: Client, rollout: Rollout, served: ServedModel, *, stream: bool) -> Rollout:
    """vLLM sends masks by a launch flag, so TRL reads them without asking.

    They must never cut a sample short. A stream cannot be drawn again, so it gets them only if they are sure to fit.
    """
    each = rollout.top_k if rollout.top_k > 0 else served.vocab_size
    fits = rollout.n * (rollout.max_tokens or served.max_model_len) * each <= MAX_MASK_IDS
    if (rollout.top_k > 0 or rollout.top_p < 1 or rollout.min_p) and (fits or not stream):
        with suppress(InvalidRequest):
            client.check(masked := rollout.model_copy(update={"return_sampling_mask": True}))
            return masked
    return rollout


class _Tokens(Choices):
    id_prefix, kind, chunk_kind = "generate", "generate", "generate.chunk"

    def __init__(self, services: Services, body: Json) -> None:
        outer = places.read(VllmBody, body)
        self._asked = asked = with_outer(outer.sampling_params, outer)
        served = served_model(services.client, asked)
        if asked.output_mode == "text" and not asked.detokenize:
            raise InvalidRequest("detokenize: output_mode text needs it to be true", "detokenize")
        own = {"prompt_token_ids": body.get("token_ids"), "logprobs": asked.logprobs}
        names, experts = {"prompt_token_ids": "token_ids"}, services.settings.enable_return_routed_experts
        rollout = parse_rollout(services.client, served, asked, own, names, usual_experts=experts)
        if asked.return_sampling_mask is None:
            rollout = _with_unasked_masks(services.client, rollout, served, stream=asked.stream)
        super().__init__(asked, served, [rollout])

    def second_try(self, logs: list[LogReader]) -> list[Rollout]:
        """If masks that nobody asked for have reached their limit, the same seed draws the samples without them."""
        if self._asked.return_sampling_mask or ("abort", "sampling_mask") not in logs[0].endings.values():
            return []
        return [self.rollouts[0].seeded(self.task_ids[0]).model_copy(update={"return_sampling_mask": False})]

    def content(self, delta: Delta) -> Json:
        content: Json = {"token_ids": delta.tokens.to_json("token_ids"), "weight_versions": delta.weight_versions}
        content["logprobs"] = None if self._asked.logprobs is None else {"content": by_token(delta.tokens, _entries)}
        return content | {"text": delta.text} if self._asked.output_mode == "text" else content

    def head(self) -> Json:
        return super().head() | {"request_id": self.id, "output_mode": self._asked.output_mode}

    def prompt_fields(self, delta: Delta) -> Json:
        return self.scores(delta) | {"prompt_token_ids": self.rollouts[0].prompt_token_ids}


@router.post("/inference/v1/generate")
@takes(VllmBody)
async def generate_tokens(request: Request, services: Context) -> Response:
    """Sample from token ids, and return choices with `token_ids`, `logprobs` and `weight_versions`."""
    return await generate(request, services, _Tokens)


@router.post("/pause")
async def pause(call: Control[_Pause]) -> Response:
    """Stop generating."""
    mode = "wait" if call.asked.wait_for_inflight_requests else call.asked.mode
    await receiving.pause(call, mode=mode, clear_cache=call.asked.clear_cache)
    return reply({"status": "paused"})


@router.post("/resume")
async def resume(call: Control[Scoped]) -> Response:
    """End a pause."""
    await receiving.resume(call)
    return reply({"status": "resumed"})


@router.get("/is_paused", name="is_paused")
async def paused(query: InQuery[PolicyQuery], services: Context) -> Response:
    """Say in `is_paused` whether the fleet, or one policy, is paused."""
    return reply({"is_paused": await is_paused(services, query.policy)})


@router.post("/abort_requests")
@router.post("/inference/v1/abort_requests")
async def abort_requests(call: Control[_Abort]) -> Response:
    """Abort the requests with these ids, or all of them."""
    asked = call.asked
    everything = not asked.request_ids if asked.abort_all is None else asked.abort_all
    result = await call.run(operations.ABORT, req_ids=asked.request_ids or [], abort_all=everything)
    return reply({"status": "aborted", "aborted": result["aborted"]})


@router.post("/reset_prefix_cache")
@router.post("/reset_mm_cache")
@router.post("/reset_encoder_cache")
async def reset_prefix_cache() -> Response:
    """Succeed and free nothing, because new weights never use the cached prefixes of old ones."""
    return reply({"success": True})


@router.get("/weight_info")
async def weight_info(query: InQuery[PolicyQuery], services: Context) -> Response:
    """Return the served `weight_version`."""
    _, policy = await services.pools.control.run(services.client.find_policy, query.policy)
    return reply({"weight_version": policy.version.label})


@router.get("/version")
async def version(request: Request) -> Response:
    """Return the `version` of vLLM that these routes follow, and `regatta_version`."""
    return reply({"version": VLLM_VERSION, "regatta_version": request.app.version})


@router.get("/load")
async def server_load(services: Context) -> Response:
    """Return `server_load`, the number of sequences and rollouts that run or wait."""
    load = Load.of(await services.pools.control.run(services.client.fleet.snapshot))
    return reply({"server_load": load.running + load.waiting})


@router.get("/get_world_size")
async def get_world_size() -> Response:
    """Return a `world_size` of 1, because one call controls every worker."""
    return reply({"world_size": 1})


@router.get("/server_info")
@router.get("/get_server_info")
async def server_info(request: Request, services: Context) -> Response:
    """Describe the fleet as one replica, in vLLM's `vllm_config` and SGLang's launch arguments.

    `dtype` is the workers' least precise compute dtype, and `compute` names them all.
    """
    status = await fleet_status(services)
    loaded = [worker for worker in status["workers"] if worker["state"] != "starting"]
    if not loaded:
        raise Unavailable("no engine has loaded the model yet")
    dtypes = sorted({worker.get("dtype") or "float32" for worker in loaded})  # The least precise comes first.
    fleet = await services.pools.control.run(services.client.snapshot)
    config = {
        "model_config": {
            "model": status["model"],
            "max_model_len": status["max_model_len"],
            "dtype": f"torch.{dtypes[0]}",
            "logprobs_mode": fleet.logprobs_mode or "processed_logprobs",
            "quantization": None,
            "return_sampling_mask": True,
            "enable_return_routed_experts": services.settings.enable_return_routed_experts,
        },
        "lora_config": {"max_lora_rank": MAX_RANK, "max_loras": MAX_LANES - 1},
        "weight_transfer_config": {"backend": "nccl"} if receiving.receivers_python(services) else None,
        # One call controls every worker, so to a trainer the fleet is a single replica.
        "parallel_config": {"data_parallel_size": 1, "tensor_parallel_size": 1},
    }
    # miles compares each of these with what it would have launched, and the address with the one that it called.
    sglang: Json = dict.fromkeys(("tp_size", "pp_size", "dp_size", "ep_size", "nnodes", "gpu_id_step"), 1)
    sglang |= {"host": request.url.hostname, "port": request.url.port or 80, "node_rank": 0, "base_gpu_id": 0}
    sglang |= {"enable_memory_saver": False, "enable_return_routed_experts": bool(fleet.model and fleet.model.experts)}
    return reply({"vllm_config": config, "compute": ", ".join(dtypes)} | sglang)


refuse(
    router,
    NO_TRANSFER,
    [
        "/start_draft_weight_update",
        "/init_communicator",
        "/update_named_param",
        "/close_communicator",
    ],
)
refuse(router, NO_CHECKER, ["/weight_checker"])
refuse(router, "there is no profiler; /metrics has the fleet's timings", ["/start_profile", "/stop_profile"])
refuse(
    router,
    "only generation is served; use /v1/completions or /v1/chat/completions",
    ["/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/score", "/v1/reward", "/pooling", "/classify"],
)
