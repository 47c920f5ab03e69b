"""The settings that Compose and the Helm chart must pass on. A new setting is among them unless it is listed here."""

from orchestrator.cli.commands import cli
from orchestrator.settings import SECTIONS

ROLES = ("coordinator", "api", "worker", "flower")
_WIRING = {"redis_url", "api_key", "api_url", "data_dir", "weights_dir", "host", "port", "flower_port"}
"""A deployment sets these itself, to match its own volumes, ports and secrets."""
_OF_OTHER_COMMANDS = {"workers", "no_flower", "redis_memory", "trainer_gpus", "published_redis", "published_api"}

DEPLOYED = {name for section in SECTIONS for name in section.model_fields} - _WIRING - _OF_OTHER_COMMANDS | {
    "log_level"
}


def settings_of(role):
    return ({option.name for option in cli.commands[role].params} | {"log_level"}) & DEPLOYED
