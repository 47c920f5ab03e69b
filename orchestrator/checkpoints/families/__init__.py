"""The model families that can be served, by their `model_type`. Each is one file here.

`DEFAULTS` has the values that transformers gives the keys that a config leaves out. `layers(config)` returns a spec for
each layer, and refuses by name any option that the specs cannot express. A family may also have `ALIASES`, from other
names of a key to its own, and `options(config)`, which gives the fields of `Architecture` that have defaults.

Four more names describe a family's checkpoints. `RENAMED` has substitutions that lead from other names of tensors to
those of transformers 5. `UNUSED` matches the start of the names to leave out. `PREDICTION_LAYERS` says that prediction
heads are saved as layers past the last. `MULTIMODAL_CLASS` is the class whose config has the text model's under
`text_config`.
"""

from typing import Any

from orchestrator.checkpoints.config import Config, refuse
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
_OTHER_TYPES = {
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "kimi_k2": "deepseek_v3",
    "ministral": "mistral",
}
_SET_FOR_THE_WHOLE = ("tie_word_embeddings", "eos_token_id", "dtype", "torch_dtype", "quantization_config")


def text_model_config(given: Config) -> dict[str, Any]:
    """Return the config from which transformers builds the text model alone, with no code from the model's folder."""
    named: str = given["model_type"]
    kind = _OTHER_TYPES.get(named, named)
    if not (multimodal := getattr(FAMILIES[kind], "MULTIMODAL_CLASS", None)):
        return {**given, "model_type": kind} if named == "kimi_k2" else dict(given)
    causal = multimodal.replace("ForConditionalGeneration", "ForCausalLM")
    return _flat(given, kind) | {"model_type": f"{kind}_text", "architectures": [causal]}


def _flat(given: Config, kind: str) -> dict[str, Any]:
    if not hasattr(FAMILIES[kind], "MULTIMODAL_CLASS") or (nested := given.get("text_config")) is None:
        return dict(given)
    if not isinstance(nested, dict):
        raise refuse("text_config", "must be an object")
    outer = {key: given[key] for key in _SET_FOR_THE_WHOLE if given.get(key) is not None}
    return nested | outer | {"architectures": given.get("architectures")}


def text_config(given: Config) -> Config:
    """Return the text model's config in one form: flat, with its family's `model_type`, key names and defaults."""
    named = given.get("model_type")
    if not isinstance(named, str) or (kind := _OTHER_TYPES.get(named, named)) not in FAMILIES:
        raise refuse("model_type", f"{named!r} is not supported (only {', '.join(FAMILIES)})")
    family, config = FAMILIES[kind], _flat(given, kind)
    aliases = getattr(family, "ALIASES", {}).items()
    config |= {key: value for alias, key in aliases if (value := config.pop(alias, None)) is not None}
    config = {**family.DEFAULTS, **config, "model_type": kind}
    if config.get("rope_parameters") is None:
        config["rope_parameters"] = family.DEFAULTS.get("rope_parameters")
    return config
