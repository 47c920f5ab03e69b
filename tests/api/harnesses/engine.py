"""The real engine, made to write the replies that a test puts in $STEERING/script, whatever a harness sends."""

import json
import os
from pathlib import Path

from orchestrator.protocol.rollouts import Rollout
from tests.engines import SteeredEngine


class ScriptedEngine(SteeredEngine):
    def add(self, rollout_id, rollout, *others, **keywords):
        script = Path(os.environ["STEERING"]) / "script"
        if script.exists() and not rollout.structured_outputs:
            turn = self._samples._tokenizer.decode(rollout.prompt_token_ids).count("<|im_start|>assistant") - 1
            says = {"choice": [json.loads(script.read_text())[turn]]}
            forced = Rollout.parse({"prompt_token_ids": [1], "structured_outputs": says})
            rollout = rollout.model_copy(update={"structured_outputs": forced.structured_outputs})
        super().add(rollout_id, rollout, *others, **keywords)
