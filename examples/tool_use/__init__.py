"""GRPO on an agent that calls a tool, through episodes. Start reading at stock.py."""
