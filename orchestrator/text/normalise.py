"""Has transformers rewrite a model's tokenizer files, so that Regatta's own processes can read them without it.

A published tokenizer.json is not the whole tokenizer: the files beside it declare more tokens, and some tokenizer
classes replace its rules for splitting text. The one that transformers saves has all of that applied.
"""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from orchestrator.checkpoints.hub import TOKENIZER_FILES, read_base
from orchestrator.errors import InvalidCheckpoint


def normalise(files: Mapping[str, str]) -> dict[str, str]:
    """Return a model's base files, with the tokenizer and chat templates as `AutoTokenizer` saves them."""
    others = {name: text for name, text in files.items() if name not in TOKENIZER_FILES}
    if "tokenizer.json" not in files:
        return others
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that PyTorch is missing.
    from transformers import AutoTokenizer  # The import takes seconds, and only the server extra installs it.

    with tempfile.TemporaryDirectory() as given, tempfile.TemporaryDirectory() as saved:
        for name, text in files.items():
            Path(given, name).parent.mkdir(exist_ok=True)
            Path(given, name).write_text(text, "utf-8")
        try:
            # A model's own code never runs. Without the key that names it, transformers uses a class of its own.
            config = json.loads(files.get("tokenizer_config.json", "{}"))
            config.pop("auto_map", None)
            Path(given, "tokenizer_config.json").write_text(json.dumps(config))
            AutoTokenizer.from_pretrained(given, trust_remote_code=False, local_files_only=True).save_pretrained(saved)
        except Exception as error:  # transformers and tokenizers raise many kinds, including Exception itself.
            names = ", ".join(name for name in TOKENIZER_FILES if name in files)
            raise InvalidCheckpoint(f"transformers cannot load the tokenizer in {names}: {error!r}") from None
        return others | read_base(Path(saved))
