"""The HTTP client for uploading and downloading weights: its connection, its errors and its retries."""

from collections.abc import Callable
from typing import TypeVar

import httpx
from tenacity import Retrying, retry_if_exception, wait_exponential

from orchestrator.errors import InvalidRequest, NotFound, RegattaError, StartupError, Unavailable, UpdateRefused
from orchestrator.net.access import check_key, is_loopback

CHUNK_BYTES = 1 << 20
RETRY_SECONDS = 20.0
"""Seconds for which a failing transfer is retried while an update waits for it."""

_REFUSALS: dict[int, type[RegattaError]] = {404: NotFound, 422: UpdateRefused}

T = TypeVar("T")


def open_api(url: str, key: str | None, *, timeout: float) -> httpx.Client:
    if key:
        check_key(key)
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or address.userinfo:
        raise StartupError("the API's URL (REGATTA_API_URL) must look like http://host:8000")
    return httpx.Client(
        base_url=address,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=httpx.Timeout(timeout, connect=5),
        verify=address.scheme == "https",  # Loading the certificates takes longer than a small request does.
        trust_env=not is_loopback(address.host),  # A proxy would connect to its own loopback address.
    )


def name_of(api: httpx.Client) -> str:
    return f"the API at {str(api.base_url).rstrip('/')}"


def checked(api: httpx.Client, response: httpx.Response) -> httpx.Response:
    """Return a successful response, or raise the API's error. Only `Unavailable` is worth a retry."""
    status = response.status_code
    if response.is_success:
        return response
    if status == 401:
        problem = "refused the key" if "Authorization" in api.headers else "needs a key"
        raise InvalidRequest(f"{name_of(api)} {problem}; set REGATTA_API_KEY to the fleet's", "api_key")
    response.read()
    try:
        body = response.json()
        message = body.get("error_message") or body["error"]["message"]
    except (ValueError, KeyError, TypeError, AttributeError):
        message = f"{status} {response.reason_phrase}"
    kind = Unavailable if status >= 500 or status in (408, 429) else _REFUSALS.get(status, InvalidRequest)
    raise kind(f"{name_of(api)} answered: {message}")


def with_retries(api: httpx.Client, attempt: Callable[[], T], keep_trying: Callable[[Unavailable], bool]) -> T:
    """Retry `attempt` while the API is unreachable or the connection breaks, until `keep_trying` returns False."""

    def attempt_once() -> T:
        try:
            return attempt()
        except httpx.RequestError as error:
            raise Unavailable(f"{name_of(api)} is unavailable: {str(error) or type(error).__name__}") from None

    retry = retry_if_exception(lambda error: isinstance(error, Unavailable) and keep_trying(error))
    return Retrying(retry=retry, wait=wait_exponential(multiplier=0.05, max=1))(attempt_once)
