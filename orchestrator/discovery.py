"""How a process finds the fleet's Redis."""

from pathlib import Path

from orchestrator.errors import StartupError
from orchestrator.settings import ConnectionSettings


def private_url_file(data_dir: Path) -> Path:
    """Where `regatta up` leaves the URL of the Redis that it started, readable by its user alone."""
    return data_dir / "redis" / "url"


def find_redis_url(settings: ConnectionSettings | None = None) -> str:
    settings = settings or ConnectionSettings()
    if settings.redis_url is not None:
        return settings.redis_url.get_secret_value()
    try:
        return private_url_file(settings.data_dir).read_text().strip()
    except OSError:
        raise StartupError(
            f"no fleet has run in {settings.data_dir}: start one with `regatta up`, or set REGATTA_REDIS_URL"
        ) from None
