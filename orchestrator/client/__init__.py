"""The trainer's client. The API and the command line send their tasks through it too."""

from orchestrator.client.handle import Handle
from orchestrator.client.trainer import Client

__all__ = ["Client", "Handle"]
