"""The status page. Its HTML holds no data about the fleet, so it is served without the key."""

import base64
import hashlib
from importlib.resources import files
from string import Template

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

from orchestrator.api.http.context import Context
from orchestrator.api.http.replies import reply
from orchestrator.client.overview import overview

router = APIRouter()


def _read(*names: str) -> str:
    return "\n".join((files(__package__) / "static" / name).read_text("utf-8") for name in names)


def _csp_hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


_STYLE = _read("status.css", "samples.css")
_PARTS = "dom requests fleet plot health tokens reader comparison episodes samples main"
_SCRIPT = _read(*(f"{part}.js" for part in _PARTS.split()))
_PAGE = Template(_read("status.html")).substitute(style=_STYLE, script=_SCRIPT)
_HEADERS = {
    # Trusted types make the browser refuse to parse any string as markup, so a label or a sample is only ever text.
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_csp_hash(_STYLE)}; script-src {_csp_hash(_SCRIPT)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/", include_in_schema=False)
async def status_page() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers=_HEADERS)


@router.get("/v1/overview")
def status_and_operations(services: Context) -> Response:
    """Return what the status page shows: the status, the progress and the recent operations."""
    return reply(overview(services.client))
