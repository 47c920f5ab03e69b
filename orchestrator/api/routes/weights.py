"""Weights over HTTP: trainers upload checkpoints and export versions, and workers download them."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, Response, StreamingResponse
from more_itertools import consume

from orchestrator.api.http.bodies import Fields
from orchestrator.api.http.context import Context
from orchestrator.api.http.schemas import InQuery, takes
from orchestrator.checkpoints.delta import DELTA_FILE
from orchestrator.checkpoints.layout import SINGLE_FILE
from orchestrator.errors import InvalidCheckpoint, NotFound, Unavailable
from orchestrator.export.source import StoreSource
from orchestrator.export.streams import Piece
from orchestrator.export.tar import as_tar
from orchestrator.net.transfers import CHUNK_BYTES
from orchestrator.protocol.catalog import ExportRequest
from orchestrator.protocol.progress import Meter, as_lines
from orchestrator.store.uploads import TooLarge, Uploads, parse_checksums, size_limit
from orchestrator.store.versions import VersionStore

logger = logging.getLogger(__name__)
router = APIRouter()


def _store(services: Context) -> VersionStore:
    store = VersionStore(services.connection.store_dir)
    if not store.initialised:
        raise Unavailable("this API has no version store; it needs the --data-dir of a coordinator that has started")
    return store


Store = Annotated[VersionStore, Depends(_store)]


def _limit(store: Store) -> int:
    return size_limit(store.architecture)


Limit = Annotated[int, Depends(_limit)]


class _Hashing(Fields):
    hash: Literal["sha256", "xxh3-128"] = "sha256"
    """The hash of the file that the reply gives, and that finishing the upload checks."""


class _Export(ExportRequest):
    check_only: bool = False
    """Reads and verifies everything, sends nothing, and answers 204 or with the damage that it found."""


def _open_files() -> Iterator[ExitStack]:
    """What is put on this stack stays open until the reply has been sent, or its caller has gone."""
    with ExitStack() as stack:
        yield stack


@router.get("/v1/export")
def export(
    query: InQuery[_Export], services: Context, store: Store, stack: Annotated[ExitStack, Depends(_open_files)]
) -> Response:
    """Send a version as a tar file of the folder that transformers loads, or PEFT for an adapter.

    The config comes after the weights, and `XXH128SUMS` last. If the version is damaged, the answer breaks off.
    """
    source = StoreSource(store, lambda: services.client.fleet.snapshot().started()[0])
    tar = as_tar(stack.enter_context(source.files(query)))
    if query.check_only:
        consume(tar)
        return Response(status_code=204)

    def pieces() -> Iterator[Piece]:
        try:
            yield from tar
        except InvalidCheckpoint as error:
            logger.error("an export broke off: %s", error)
            raise

    download = {"Content-Disposition": 'attachment; filename="export.tar"'}
    return StreamingResponse(pieces(), media_type="application/x-tar", headers=download)


@router.post("/v1/uploads", status_code=201)
def begin_upload(store: Store, limit: Limit) -> dict[str, Any]:
    """Open an upload of a checkpoint, and return `{id, max_bytes}`."""
    return {"id": Uploads(store.root).begin(), "max_bytes": limit}


@router.put("/v1/uploads/{upload}/{name:path}")
@takes(bytes, media="application/octet-stream")
async def receive_file(
    upload: str, name: str, request: Request, services: Context, store: Store, limit: Limit, query: InQuery[_Hashing]
) -> dict[str, Any]:
    """Store one file of an upload, and return its `name`, `size` and hash.

    A repeat replaces the file, and a broken transfer changes nothing.
    """
    declared = request.headers.get("content-length")
    size, meter, showing = int(declared) if declared else None, Meter("upload"), ExitStack()
    with Uploads(store.root).receive(upload, name, size, limit, query.hash) as file:
        meter.begin(f"receiving {name}", size)
        showing.enter_context(services.client.progress.showing(meter, as_lines(logger.info)))
        try:
            buffer = bytearray()
            async for received in request.stream():
                buffer += received
                meter.advance(len(received))
                if len(buffer) >= CHUNK_BYTES:
                    await run_in_threadpool(file.write, buffer)
                    buffer.clear()
            await run_in_threadpool(file.write, buffer)
            meter.begin(f"syncing {name} to disk", file.size, file.size)
            return {"name": name, "size": file.size, query.hash: await run_in_threadpool(file.keep)}
        finally:
            await run_in_threadpool(showing.close)  # This calls Redis, which the event loop must not wait for.


@router.post("/v1/uploads/{upload}")
@takes(str, media="text/plain")
async def finish_upload(upload: str, request: Request, store: Store, limit: Limit) -> dict[str, Any]:
    """Finish an upload with exactly the files in the body, so that an update can read it.

    The body is the output of `sha256sum`, or of `xxh128sum` for files that were sent with that hash.
    """
    body = bytearray()
    async for received in request.stream():
        body += received
        if len(body) > CHUNK_BYTES:
            raise TooLarge("the list of checksums is longer than 1 MiB")
    checksums = parse_checksums(body.decode(errors="replace"))
    await run_in_threadpool(Uploads(store.root).finish, upload, checksums, limit)
    return {"id": upload, "files": sorted(checksums)}


@router.delete("/v1/uploads/{upload}", status_code=204)
def abandon_upload(upload: str, store: Store) -> None:
    """Drop an open upload."""
    Uploads(store.root).abandon(upload)


@router.get("/v1/weights/{folder}")
def send_weights(folder: str, store: Store) -> FileResponse:
    """Send a version's weights or delta to a worker.

    `Range` resumes a transfer. A version is named by its folder, because it has no label while it is staged.
    """
    delta = store.path(folder) / DELTA_FILE
    path = delta if delta.exists() else delta.with_name(SINGLE_FILE)
    try:
        response = FileResponse(path, media_type="application/octet-stream", stat_result=path.stat())
    except OSError:
        raise NotFound("its version store does not hold these weights") from None
    response.chunk_size = CHUNK_BYTES
    return response
