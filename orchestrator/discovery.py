"""How a process finds the fleet's Redis."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.errors import StartupError
from orchestrator.protocol.progress import Listener, Meter, Progress, reporting
from orchestrator.settings import ConnectionSettings, PublishedSettings

_START_FILE = "starting.json"
_START_LIFETIME = 10.0
"""The start file counts for this many seconds after its last write, because a killed start leaves it behind."""


def private_url_file(data_dir: Path) -> Path:
    """The file in which `regatta up` stores its private Redis's URL. Only its owner can read it."""
    return data_dir / "redis" / "url"


def api_url_file(data_dir: Path) -> Path:
    """The file in which `regatta up` stores its API's URL."""
    return data_dir / "api-url"


def write_private(path: Path, text: str) -> None:
    """Replace a file with one that only its owner can read, even if other users may write in the folder."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    partial.touch(0o600, exist_ok=False)
    partial.write_text(text)
    partial.replace(path)


@contextmanager
def announcing_start(data_dir: Path, meter: Meter, *listeners: Listener) -> Iterator[None]:
    """Keep the progress of `regatta up` in a file, because at first there is no Redis to keep it in."""
    path = data_dir / _START_FILE

    def write(progress: Progress) -> None:
        with suppress(OSError):  # The start itself reports a disk that cannot be written.
            write_private(path, progress.model_dump_json())

    write(meter.read())
    try:
        with reporting(meter.read, write, *listeners):
            yield
    finally:
        path.unlink(missing_ok=True)


def find_start(data_dir: Path) -> Progress | None:
    """Return how far `regatta up` has got, if it is starting a fleet in this folder."""
    path = data_dir / _START_FILE
    with suppress(OSError, ValueError):
        if time.time() - path.stat().st_mtime < _START_LIFETIME:
            return Progress.model_validate_json(path.read_bytes())
    return None


def _stored_url(path: Path) -> str | None:
    with suppress(OSError):
        return path.read_text().strip()
    return None


def private_url(data_dir: Path) -> str | None:
    return _stored_url(private_url_file(data_dir))


def is_own_api(settings: ConnectionSettings) -> bool:
    """Return whether `api_url` is that of the `regatta up` in the data folder."""
    url = settings.api_url
    return url is not None and url.rstrip("/") == _stored_url(api_url_file(settings.data_dir))


def find_redis_url(settings: ConnectionSettings | None = None) -> str:
    settings = settings or ConnectionSettings()
    if settings.redis_url is not None:
        return settings.redis_url.get_secret_value()
    if settings.api_url is not None and not is_own_api(settings):
        raise StartupError(f"the API at {settings.api_url} is not this machine's fleet; set its REGATTA_REDIS_URL too")
    if url := private_url(settings.data_dir):
        return url
    raise StartupError(
        f"no fleet has run in {settings.data_dir}: start one with `regatta up`, or set REGATTA_REDIS_URL"
    )


def trainer_environment(settings: ConnectionSettings, published: PublishedSettings) -> dict[str, str]:
    """The environment variables that a client needs to find this fleet and authenticate."""
    redis_url = find_redis_url(settings)
    if published.published_redis:
        parts = urlsplit(redis_url)
        credentials, at, _ = parts.netloc.rpartition("@")
        redis_url = parts._replace(netloc=credentials + at + published.published_redis).geturl()
    api_url = published.published_api or settings.api_url or _stored_url(api_url_file(settings.data_dir))
    found = {"REGATTA_REDIS_URL": redis_url, "REGATTA_API_URL": api_url, "REGATTA_API_KEY": settings.plain_api_key}
    return {name: value for name, value in found.items() if value}
