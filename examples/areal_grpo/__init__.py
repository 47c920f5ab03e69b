"""AReaL's GRPO loop against a fleet. `python -m examples.areal_grpo` runs it."""
