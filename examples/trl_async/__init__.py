"""TRL's AsyncGRPOTrainer with LoRA against a fleet. `python -m examples.trl_async` runs it."""
