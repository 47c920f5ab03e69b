"""The sizes of what is measured. Under the interpreter they only rehearse the code."""

from itertools import count

from benchmarks.gpu.models import INTERPRETED, prompt

DECODING = (1, 2, 3) if INTERPRETED else (1, 64, 256)
"""The numbers of sequences that decode together."""
CONTEXT, LONG_PROMPT, TOKENS = (9, 70, 2) if INTERPRETED else (512, 4000, 512)
PROMPTS, GROUP, LONG_GROUP = (2, 2, 1) if INTERPRETED else (32, 8, 16)
ADAPTERS, RANK = 2 if INTERPRETED else 8, 16
TAIL, TAIL_CONTEXT = (2, 144) if INTERPRETED else (8, 32_000)
"""A few new tokens over a long context, as in a tool's turn."""
HEIGHTS = (64,) if INTERPRETED else (64, 128, 256, 512, 4096)

_seeds = count(1000)


def new_prompts(vocab_size: int, number: int = PROMPTS, length: int = CONTEXT) -> list[list[int]]:
    """None of them is in the prefix cache."""
    return [prompt(length, vocab_size, next(_seeds)) for _ in range(number)]
