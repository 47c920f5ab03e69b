"""What every back end provides."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from workers.model.adapters import Adapter, Updates
from workers.model.batch import Batch
from workers.model.draws import Drawn, Draws
from workers.model.patching import Patching
from workers.model.weights import Layer, Matrix, Staging, Values, Weights
from workers.scheduling.pools import Pools

Rows = Any
"""Activations, with a row for each token. They stay valid until a later call writes the same kind of activations."""


class StepResult(NamedTuple):
    drawn: list[Drawn]
    """The result of each of the batch's `draws`."""
    routed_experts: np.ndarray | None = None
    """If the batch asks for them, each row's experts as int16 [rows, layers, top_k], in the order that `Router` gives.

    A layer without experts has -1. The caller may keep the array.
    """


Pending = Callable[[], StepResult]
"""Waits for a step to end."""
QueueDraws = Callable[[tuple[Draws, ...]], Pending]
"""Completes a step that `Backend.begin` has begun, with what its batch's `draws` should be."""


class Precision(NamedTuple):
    """The type in which a back end takes its matrices. Vectors and biases always come as float32."""

    matrices: str | None
    """`None` leaves them as they were stored."""
    may_round: bool
    """Whether weights that would lose bits in that type are rounded. Otherwise they are refused."""


class BatchLimits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int


class Memory(NamedTuple):
    """A back end's figures for sizing the KV pool, in bytes."""

    free: int
    fixed: int
    """What the engine needs besides its pool."""
    fixed_purpose: str
    """What `fixed` is for, in words for an error message."""
    units: Pools
    """The size of one block or state in each pool. It is 0 for a pool that the model has no layer for."""
    default_pool: int
    """What the pool may take unless --num-kv-blocks is set, before --memory-share is applied."""
    weights: int
    """What all loaded weights and adapters may take together: --weights-memory, or its default."""
    staging_only: int = 0
    """The part of `weights` that is on the host. An update may wait there, but nothing can be served from it."""


class LayerStep(Protocol):
    """The kernels of a layer, bound to one batch. As on a GPU's stream, a call may only queue its work.

    A matmul also adds each row's LoRA update, before any gate. A row without one keeps the bits of the base alone.
    """

    def norm(self, rows: Rows, weight: Values) -> Rows:
        """A row whose squares overflow becomes NaN. A scale of zero would hide that, and every token would tie."""

    def linear(self, rows: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, residual: Rows, rows: Rows, matrix: Matrix) -> Rows:
        """`residual + linear(rows)`, possibly in place."""

    def gated_linear(self, rows: Rows, matrix: Matrix) -> Rows:
        """`silu(gate(rows)) * up(rows)`."""

    def head_linear(self, rows: Rows, stack: Matrix) -> Rows:
        """Each row has the inputs of every head, and each head has its own matrix. The results lie side by side."""

    def attend(self, qkv: Rows, index: int, layer: Layer) -> Rows:
        """Normalise and rotate queries and keys, store the whole batch's KV, then attend causally.

        `index` is that of the layer, whose `Attention` spec gives the shape and the options.
        """

    def attend_latent(self, queries: Rows, latent: Rows, index: int, layer: Layer) -> Rows:
        """Like `attend`, for `LatentAttention`. A row of `latent` is one key, whose unrotated part is normalised.

        That key is also the value. Nothing uses the rotated part of a head's result, which only has to be finite.
        """

    def recur(self, projected: Rows, index: int, layer: Layer) -> Rows:
        """Take each sequence's rows through the layer's `DeltaNet`, from and to the states that the batch names."""

    def add_experts(
        self, residual: Rows, rows: Rows, logits: Rows, shared: Rows | None, index: int, layer: Layer
    ) -> Rows:
        """Add the weighted results of the experts that the router's `logits` choose, and the shared expert's result.

        Logits that are not finite still choose experts that exist, and make the row NaN.
        """


class Step(LayerStep, Protocol):
    def embed(self, table: Matrix) -> Rows: ...

    def pick(self, rows: Rows, draws: Draws) -> Rows:
        """The rows that `draws.logit_rows` names."""

    def draw(self, rows: Rows, head: Matrix, draws: Draws) -> None:
        """Multiply the picked rows by the output head, and make the draws from those logits."""


class Backend(Protocol):
    """The kernels of one engine on one device. It owns its precision, its memory and its served weights."""

    dtype: str
    """The compute dtype."""
    is_bit_exact: bool
    """Whether a token's log-probability has the same bits in any batch, drawn or scored."""
    kernel_check: str | None
    """What the check at start found, or why a faster back end is not in use."""
    block_size: int
    precision: Precision
    limits: BatchLimits
    """What the settings ask for, or else this back end's defaults."""

    @property
    def max_overlap_rows(self) -> float:
        """Overlap scheduling may start a batch while the last is still running, if neither has more rows than this."""

    def memory(self) -> Memory: ...

    def begin_staging(self) -> Staging:
        """Any thread may call this."""

    def begin_patching(self, base: Weights) -> Patching | None:
        """Like `begin_staging`, for a copy of these weights. `None` means that they cannot be copied where they are."""

    def stage_adapter(self, updates: Updates) -> Adapter:
        """Lay out an adapter. Any thread may call this."""

    def bytes_for(self, stored_size: int, *, is_adapter: bool) -> int:
        """What a stored version of this size takes once it is staged. An adapter is stored in float32."""

    def serve(self, *bases: Weights) -> None:
        """From now on batches run only on these weights. Let go of any others, and of every adapter.

        It is called whenever a lane changes, while no step is running.
        """

    def allocate_kv(self, counts: Pools) -> None:
        """Allocate this many blocks or states in each pool."""

    def release_kv(self) -> None:
        """Let go of the KV pool and of any working memory."""

    def trim(self) -> None:
        """Return to the device what its allocator keeps of the memory that was let go."""

    def try_batch(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> list[Drawn] | None:
        """Run a batch whose weights may be only staged, and keep nothing of them. No step is running meanwhile.

        The result is `None` if the kernels cannot reach those weights until they are served.
        """

    def run(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> Pending:
        """A step with several bases runs a batch for each, and waits for one before it starts the next."""

    def begin(self, batch: Batch, weights: Weights, adapters: Sequence[Adapter] = ()) -> QueueDraws:
        """Like `run`, but queue only the layers, so that the host can work out the draws while they run.

        The batch has draws, and the result must be called before any other batch is started.
        """
