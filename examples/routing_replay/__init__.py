"""GRPO on a mixture of experts, with the fleet's routing replayed. `python -m examples.routing_replay` runs it."""
