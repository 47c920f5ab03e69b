"""The client's calls that move weights into the fleet and out of it."""

import threading
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from orchestrator.client import prompts as prompting
from orchestrator.client.archive_calls import ArchiveClient
from orchestrator.client.shapes import UpdateResult
from orchestrator.protocol.catalog import ExportRequest, ExportResult
from orchestrator.protocol.operations import UPDATE_WEIGHTS, KvPolicy, UpdateWeights
from orchestrator.protocol.progress import Listener, Meter

if TYPE_CHECKING:  # These bring in HTTP and the checkpoint formats, so they are imported at their first use.
    from orchestrator.client.publishing import Publisher, Weights
    from orchestrator.export.remote import RemoteSource
    from orchestrator.export.source import StoreSource


class WeightsClient(ArchiveClient):
    def __init__(
        self,
        redis_url: str | None,
        policy: str | None,
        on_progress: Listener | None,
        api_url: str | None,
        api_key: str | None,
    ) -> None:
        super().__init__(redis_url, policy, on_progress, api_url, api_key)
        self._api_is_explicit = api_url is not None
        self._publisher: Publisher | None = None
        self._making_publisher = threading.Lock()

    def publish(
        self,
        weights: "Weights",
        version: str | int | None = None,
        *,
        kv_cache: KvPolicy | None = None,
        timeout: float | None = None,
        delta: bool = True,
        merged: bool = False,
        policy: str | None = None,
        adapter_config: Any = None,
        base: str | int | None = None,
        base_run: int | None = None,
        serve: bool = True,
        sender_run: int | None = None,
    ) -> UpdateResult:
        """Serve new weights, and return once no new token can come from older ones. It needs no pause.

        `weights` is a checkpoint's folder, or a Paddle, PyTorch or NumPy state dict with transformers' names, in
        float32, float16 or bfloat16. Do not change it during the call. The label `version` is the next free integer by
        default. A new name as `policy` makes that policy. With `kv_cache="keep"`, running samples keep their old KV,
        and their spans get `stale_kv`. If about a tenth of the values or fewer have changed, only those are sent;
        `delta=False` sends and stores the whole.

        A LoRA adapter is a PEFT folder, or a state dict with its `adapter_config`. It lies over the full version `base`
        of the run `base_run`, which by default is the policy's present base. `merged=True` instead serves a PEFT model
        as full weights, after its `merge_adapter()`.

        `serve=False` only stores the weights, as a version of an existing policy that is retained until `release`.

        A refused update changes nothing. It raises `InvalidCheckpoint` for a bad tensor or file, `Conflict` for a label
        that other weights have had in this run, and `UpdateRefused` for lack of memory or disk, or weights that
        overflow.
        """
        options = {"version": prompting.plain(version), "kv_cache": kv_cache, "timeout": timeout}
        options |= {"merged": merged or None, "serve": serve}
        policy = self.policy if policy is None else policy
        options |= {"policy": policy, "base": prompting.plain(base), "base_run": base_run, "sender_run": sender_run}
        UpdateWeights.parse(options | {"model_path": "."})  # Bad options are refused before gigabytes are written.
        meter, listener = Meter("publish", "preparing"), self._listener()
        with ExitStack() as showing:

            def update(source: dict[str, str]) -> UpdateResult:
                showing.close()  # The coordinator reports from here on, unless the whole has to be sent after all.
                try:
                    return cast(UpdateResult, self._follow(self.submit(UPDATE_WEIGHTS, source | options), listener))
                finally:
                    showing.enter_context(self.progress.showing(meter, listener))

            showing.enter_context(self.progress.showing(meter, listener))
            return self._own_publisher().publish(
                weights, update, meter, delta=delta, merged=merged, policy=policy, adapter_config=adapter_config
            )

    def export(
        self,
        folder: str | PathLike[str],
        version: str | int | None = None,
        *,
        policy: str | None = None,
        run: int | None = None,
        with_base: bool = False,
    ) -> ExportResult:
        """Write a version, by default the served one, as a folder that transformers loads, or PEFT for an adapter.

        `folder` must be new or empty, and appears only once it is whole and verified. `run` is as for `rollback`.
        `with_base=True` also writes the full version under an adapter, into the subfolder `base`. Away from the
        coordinator's disk, this needs `api_url`. Raises `NotFound` for a version that is no longer kept, `Conflict` if
        the folder has files, and `InvalidCheckpoint` if the stored weights are damaged.
        """
        from orchestrator.export.folder import write_folder

        choice = {"version": prompting.plain(version), "policy": policy or self.policy, "run": run}
        request = ExportRequest.parse(choice | {"with_base": with_base})
        return write_folder(folder, self.version_source().files(request), self._listener())

    def version_source(self) -> "StoreSource | RemoteSource":
        """Return the fleet's store if this process can read it and was given no `api_url`, and otherwise an API."""
        from orchestrator.export.remote import RemoteSource
        from orchestrator.export.source import StoreSource
        from orchestrator.store.journal import Journal
        from orchestrator.store.versions import VersionStore

        state, model = self.fleet.snapshot().started()
        if model.store_dir and not self._api_is_explicit:
            store = VersionStore(Path(model.store_dir))
            with suppress(OSError):
                if store.initialised and Journal(store.root).store_id == state.store_id:
                    return StoreSource(store, lambda: self.fleet.snapshot().started()[0])
        return RemoteSource(self._find_api("reading versions away from the coordinator's disk"), self._api_key)

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()
        super().close()

    def _own_publisher(self) -> "Publisher":
        with self._making_publisher:
            if self._publisher is None:
                from orchestrator.client.publishing import Api, Publisher

                api = Api(self._api_url, self._api_key, explicit=self._api_is_explicit) if self._api_url else None
                self._publisher = Publisher(self, api)
            return self._publisher
