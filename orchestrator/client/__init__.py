"""The trainer's client. The API and the command line send their tasks through it too."""

from orchestrator.client.handle import DELIVERED_TTL, Handle
from orchestrator.client.shapes import Result
from orchestrator.client.trainer import Client

__all__ = ["DELIVERED_TTL", "Client", "Handle", "Result"]
