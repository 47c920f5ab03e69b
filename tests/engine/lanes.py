"""Several lanes in one engine, each with the plain implementation of its weights."""

from tests.engine.driving import load, load_adapter, start
from tests.plain_llama import PlainLlama
from tests.tiny import write_tiny_adapter, write_tiny_model

SIZES = {"hidden_size": 70, "intermediate_size": 101, "head_dim": 22, "num_attention_heads": 6}
"""No size is a multiple of a vector's."""
ADAPTERS = {
    "all": {"rank": 16},
    "uneven": {
        "rank": 3,
        "target_modules": ["k_proj", "v_proj", "up_proj", "layers.0.mlp.down_proj", "lm_head"],
        "use_rslora": True,
        "rank_pattern": {"v_proj": 128, "lm_head": 17},
        "alpha_pattern": {"up_proj": 2},
    },
}
LANES = {
    "": ("a", None),
    "all": ("a", "all"),
    "uneven": ("a", "uneven"),
    "pin": ("a", "all"),
    "b": ("b", None),
    "b-uneven": ("b", "uneven"),
}
"""The base and the adapter of each lane."""


class Lanes:
    """Each lane's version is called after the lane."""

    def __init__(self, folder, **config):
        config = {"dtype": "bfloat16", "model_type": "qwen3", "tie_word_embeddings": True} | SIZES | config
        self.bases = {name: write_tiny_model(folder / name, seed, **config) for seed, name in enumerate("ab")}
        self.adapters = {
            name: write_tiny_adapter(folder / name, self.bases["a"], seed, **fields)
            for seed, (name, fields) in enumerate(ADAPTERS.items())
        }

    def start(self, **settings):
        return self.assign(start(self.bases["a"], **settings))

    def assign(self, engine):
        bases = {name: load(engine, folder) for name, folder in self.bases.items()}
        adapters = {name: load_adapter(engine, folder) for name, folder in self.adapters.items()}
        for lane, (base, adapter) in LANES.items():
            engine.assign(lane, bases[base], adapters.get(adapter), f"v-{lane}", 0, keep_kv=False)
        return engine

    def expected(self, lane, prompt, token_ids):
        """The log-probabilities that the lane's weights give the tokens after a prompt."""
        base, adapter = LANES[lane]
        model = PlainLlama(self.bases[base])
        model = model.with_adapter(self.adapters[adapter]) if adapter else model
        rows = model.logprobs([*prompt, *token_ids])[len(prompt) - 1 :]
        return [row[token_id] for row, token_id in zip(rows, token_ids, strict=False)]
