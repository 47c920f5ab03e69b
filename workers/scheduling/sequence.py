"""A sample as the scheduler sees it."""

from array import array
from dataclasses import dataclass, field
from hashlib import blake2b

NO_STATE = -1


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt and every token drawn so far."""
    prompt_length: int
    lane: str = ""
    """The lane whose weights compute it. Sequences share KV only if their lanes and their salts are equal."""
    salt: bytes = b""
    priority: int = 0
    overtaken: int = 0
    """How many sequences of a more urgent priority have been put in front of it while it waited."""
    scoring: bool = False
    """The logits of the prompt's tokens are wanted, from one version. This ends with the first draw."""
    scored_from: int = 0
    """The first position whose logits are wanted."""
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    """The blocks that hold its KV, packed so that a batch copies them whole. It is empty unless the sequence runs."""
    window_table: "array[int]" = field(default_factory=lambda: array("i"))
    """Like `block_table`, for the layers that have a window. It grows only as the sequence is computed."""
    states: dict[int, int] = field(default_factory=dict)
    """The slots of the recurrent states that it holds, by the number of tokens that each has taken in."""
    state_source: int = NO_STATE
    """The slot from which its latest work starts."""
    resume_points: tuple[int, ...] = ()
    """The positions at which other sequences are likely to start from its window or its state."""
    latest_snapshot: int = 0
    """The position of the snapshot that its next one supersedes."""
    computed: int = 0
    """How many leading tokens have their KV in those blocks, once every planned step has run."""
    published: int = 0
    """How many leading blocks have been offered to the prefix cache."""
    stale: bool = False
    """Some of its KV came from older weights."""
    admitted_before: bool = False
    _digests: list[bytes] = field(default_factory=list)

    def change_salt(self, salt: bytes) -> None:
        self.salt = salt
        self._digests.clear()

    def digest(self, index: int, block_size: int) -> bytes:
        """Return a hash of the content of full block `index`: its tokens, all tokens before it, and the salt."""
        while len(self._digests) <= index:
            start = len(self._digests) * block_size
            parent = self._digests[-1] if self._digests else blake2b(self.salt, digest_size=32).digest()
            content = array("q", self.tokens[start : start + block_size]).tobytes()
            self._digests.append(blake2b(parent + content, digest_size=32).digest())
        return self._digests[index]
