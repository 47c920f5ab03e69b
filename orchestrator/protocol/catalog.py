"""The list of a policy's stored versions, and the arguments and the result of an export."""

from typing import Any, NotRequired, TypedDict

from pydantic import Field

from orchestrator.protocol.policies import Policy
from orchestrator.protocol.rollouts import Arguments, Label, Name


def listing(policy: Policy) -> dict[str, Any]:
    """Return the served version's name, and the kept, retained and pinned versions from oldest to newest."""
    pinned, served = [pin.version for pin in policy.pins], policy.version
    marks = {"pinned": {one.name for one in pinned}, "retained": {one.name for one in policy.retained}}
    versions = {version.name: version for version in (*pinned, *policy.retained, *policy.kept)}
    listed = [
        {"version": version.label}
        | version.model_dump(exclude={"label", "folder", "source", "base", "policy_id"})
        | ({"base": version.base.label} if version.base else {})
        | {mark: True for mark, names in marks.items() if version.name in names}
        for version in sorted(versions.values(), key=lambda version: version.created_at)
    ]
    # Most labels are listed once, and then name the served version alone.
    is_ambiguous = sum(label == served.label for label, _ in versions) > 1
    return {"version": served.label, **({"version_run": served.run} if is_ambiguous else {}), "versions": listed}


class ExportRequest(Arguments):
    version: Label | None = None
    """The version's label. The default is the served version."""
    policy: Name | None = None
    """The policy that has the version. The default is the served model."""
    run: int | None = Field(default=None, ge=0, lt=2**31)
    """The run that made the version, by default the last that used its label."""
    with_base: bool = False
    """Also writes the full version under an adapter, into the subfolder `base`."""


class ExportResult(TypedDict):
    """What an export wrote. The folder has the same in `regatta_version.json`."""

    policy: str
    version: str
    run: int
    checksum: str
    """The version's checksum in the fleet."""
    size: int
    """About how many bytes the weights take."""
    base: NotRequired[str]
    """For an adapter, the label of the full version under it."""
    base_run: NotRequired[int]
    base_checksum: NotRequired[str]
    base_model: NotRequired[str | None]
    """For an adapter, the hub id or the folder that has its base. `None` means that only the fleet has it."""
