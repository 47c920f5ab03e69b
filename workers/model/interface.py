"""What every back end provides."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from workers.model.adapters import Adapter, Updates
from workers.model.batch import Batch
from workers.model.draws import Drawn, Draws

if TYPE_CHECKING:
    from workers.model.weights import Weights

Matrix = Any
"""A weight and its bias, in the back end's own layout."""
Vector = Any
"""A norm's weight, in the back end's own layout."""
Rows = Any
"""Activations, with a row for each token. They stay valid until the kernel that made them is called again."""

Pending = Callable[[], list[Drawn]]
"""Waits for a step to end, and returns the result of each of its batch's `draws`."""


class Precision(NamedTuple):
    """The types in which a back end takes its weights. `None` leaves them as they were stored."""

    matrices: str | None
    vectors: str | None
    may_round: bool


class Memory(NamedTuple):
    """A back end's figures for sizing the KV pool, in bytes."""

    free: int
    fixed: int
    """What the engine needs besides its pool."""
    fixed_purpose: str
    """What `fixed` is for, in words for an error message."""
    block: int
    default_pool: int
    """What the pool may take unless --num-kv-blocks is set, before --memory-share is applied."""
    weights: int
    """What all loaded weights and adapters may take together: --weights-memory, or its default."""


class Staging(Protocol):
    """Lays out one version's weights. It runs on a loading thread, beside the steps of the version before.

    It must copy what it keeps of an array, whose memory may be used again once the call has returned.
    """

    def matrix(self, weight: np.ndarray, bias: np.ndarray | None, *, gated: bool = False) -> Matrix:
        """`weight` is [outputs, inputs]. A gated one has the gate's outputs first, and then as many `up` outputs."""

    def vector(self, values: np.ndarray) -> Vector: ...


class LayerStep(Protocol):
    """The kernels of a layer, bound to one batch. As on a GPU's stream, a call may only queue its work."""

    def norm(self, rows: Rows, weight: Vector) -> Rows:
        """A row whose squares overflow becomes NaN. A scale of zero would hide that, and every token would tie."""

    def adapted(self, matrix: Matrix, site: int) -> Matrix:
        """What to multiply by in place of `matrix`, so that each row also gains its adapter's update at `site`.

        The update comes before the gate. A row whose adapter lacks the site has the bits that `matrix` gives it.
        """

    def linear(self, rows: Rows, matrix: Matrix) -> Rows: ...

    def add_linear(self, residual: Rows, rows: Rows, matrix: Matrix) -> Rows:
        """`residual + linear(rows)`, possibly in place."""

    def gated_linear(self, rows: Rows, matrix: Matrix) -> Rows:
        """`silu(gate(rows)) * up(rows)`."""

    def attend(self, qkv: Rows, layer: int, query_norm: Vector | None, key_norm: Vector | None) -> Rows:
        """Normalise and rotate queries and keys, store the whole batch's KV, then attend causally."""


class Step(LayerStep, Protocol):
    def embed(self, table: Matrix) -> Rows: ...

    def pick(self, rows: Rows, draws: Draws) -> Rows:
        """The rows that `draws.logit_rows` names."""

    def draw(self, rows: Rows, head: Matrix, draws: Draws) -> None:
        """Multiply the picked rows by the output head, and make the draws from those logits."""


class Backend(Protocol):
    """The arithmetic of one engine on one device. It owns its precision, its memory and its served weights."""

    dtype: str
    """The type of its arithmetic."""
    is_bit_exact: bool
    """Whether a token's log-probability has the same bits in any batch, drawn or scored."""
    block_size: int
    precision: Precision

    @property
    def max_overlap_rows(self) -> float:
        """`run` may be given a batch before the last has been waited for, if neither has more rows than this."""

    def memory(self) -> Memory: ...

    def begin_staging(self) -> Staging:
        """Any thread may call this."""

    def stage_adapter(self, updates: Updates) -> Any:
        """Lay out an adapter, and return its `Adapter.staged`. Any thread may call this."""

    def bytes_for_weights(self, stored_size: int) -> int:
        """What a stored version of this size takes once it is staged."""

    def bytes_for_adapter(self, stored_size: int) -> int:
        """The same for an adapter, which is stored in float32."""

    def serve(self, *bases: "Weights") -> None:
        """From now on batches run only on these weights. Let go of any others, and of every adapter.

        It is called whenever a lane changes, while no step is running.
        """

    def allocate_kv(self, num_blocks: int) -> None: ...

    def release_kv(self) -> None:
        """Let go of the KV pool and of any working memory."""

    def trim(self) -> None:
        """Return to the system what allocators keep of the memory that was let go."""

    def try_batch(self, batch: Batch, weights: "Weights", adapters: Sequence[Adapter] = ()) -> list[Drawn] | None:
        """Run a batch whose weights may be only staged, and keep nothing of them. No step is running meanwhile.

        The result is `None` if the kernels cannot reach those weights until they are served.
        """

    def run(self, batch: Batch, weights: "Weights", adapters: Sequence[Adapter] = ()) -> Pending:
        """A step with several bases runs a batch for each, and waits for one before it starts the next."""
