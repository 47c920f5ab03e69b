"""An engine without a model that dies of any rollout, and so restarts quickly."""

from benchmarks.gpu_pace import ColumnEngine


class CrashingEngine(ColumnEngine):
    def __init__(self, settings, base):
        super().__init__(settings, base)
        self.max_model_len = 512

    def step_columns(self):
        raise RuntimeError("this engine cannot run any rollout")
