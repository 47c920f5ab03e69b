"""The model families that can be served, by their `model_type`. Each is one file here, which defines two names.

`DEFAULTS` has the values that transformers gives the keys that a config leaves out. `layers(config)` returns a spec for
each layer, and refuses by name any option that the specs cannot express.
"""

from orchestrator.checkpoints.families import ernie4_5, llama, qwen2, qwen3, smollm3

FAMILIES = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3, "smollm3": smollm3, "ernie4_5": ernie4_5}
