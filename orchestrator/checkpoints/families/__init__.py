"""The model families that can be served, by their `model_type`. Each is one file here.

`DEFAULTS` has the values that transformers gives the keys that a config leaves out. `layers(config)` returns a spec for
each layer, and refuses by name any option that the specs cannot express. A family may also have `ALIASES`, from other
names of a key to its own, and `options(config)`, which gives the fields of `Architecture` that have defaults.

Three more names describe a family's checkpoints. `RENAMED` has substitutions that lead from other names of tensors to
those of transformers 5. `UNUSED` matches the start of the names to leave out. `PREDICTION_LAYERS` says that prediction
heads are saved as layers past the last.
"""

from orchestrator.checkpoints.families import (
    deepseek_v3,
    ernie4_5,
    ernie4_5_moe,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granitemoe,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)

_DENSE = (llama, mistral, qwen2, qwen3, qwen3_5, smollm3, ernie4_5)
_MIXTURES = (qwen3_moe, qwen3_5_moe, granitemoe, ernie4_5_moe, glm4_moe, glm4_moe_lite, deepseek_v3, gpt_oss)
FAMILIES = {family.__name__.rpartition(".")[2]: family for family in (*_DENSE, *_MIXTURES)}
