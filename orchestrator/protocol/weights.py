"""Stored weights, and the versions that label them."""

from operator import not_
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class StoredFile(Record):
    folder: str
    size: int
    digest: str
    """The hash of the file's own bytes."""


class StoredWeights(Record):
    """Weights in the version store. The fields that store format 1 lacks are left out while they are empty."""

    folder: str
    checksum: str
    """Names the weights however they came, and verifies each read. See `canonical.Checksum` and `is_sha256`."""
    size: int
    """The bytes of the canonical file, even if only a delta is stored."""
    digest: str | None = Field(default=None, exclude_if=not_)
    """XXH3-128 of the canonical file. Since store format 5, a delta has none."""
    chain: list[StoredFile] = Field(default=[], exclude_if=not_)
    """For a delta: a whole file, and then the deltas to apply to it in turn. The last is in `folder`."""
    alias: str | None = Field(default=None, exclude_if=not_)
    """The number that slime gave these weights, by which its next delta names them."""
    rank: int | None = Field(default=None, exclude_if=not_)
    """Only an adapter has this: the largest rank of its layers."""
    source: str | None = Field(default=None, exclude_if=not_)
    """The whole checkpoint or the adapter that it was read from by path, which a reload reads again."""

    @property
    def files(self) -> list[StoredFile]:
        return self.chain or [StoredFile(folder=self.folder, size=self.size, digest=self.digest or self.checksum)]

    def follows(self, earlier: "StoredWeights") -> bool:
        """Return whether these weights are stored as the earlier ones and further deltas."""
        return len(self.files) > len(earlier.files) and self.files[: len(earlier.files)] == earlier.files


class Version(StoredWeights):
    label: str
    created_at: float
    parent: str | None = None
    """The label that was being served when this version arrived: where a rollback goes by default."""
    policy_id: str = Field(default="", exclude_if=not_)
    """The policy that gave it its label. An adapter's base may be the default policy's."""
    run: int = Field(default=0, exclude_if=not_)
    """The run of its policy in which it was made. A label is used once in each run."""
    parent_run: int = Field(default=0, exclude_if=not_)
    base: "Version | None" = Field(default=None, exclude_if=not_)
    """The full version under an adapter."""
    is_own_copy: bool = Field(default=False, exclude_if=not_)
    """Workers read it from the store again, even if another lane has these weights loaded. An audit asks for this."""

    @property
    def key(self) -> str:
        """Versions with the same key share one copy in a worker's memory."""
        return f"{self.folder}, own copy" if self.is_own_copy else self.folder

    @property
    def name(self) -> tuple[str, int]:
        return self.label, self.run

    @property
    def full(self) -> "Version":
        return self.base or self

    @property
    def parts(self) -> list["Version"]:
        """What an engine loads in order to serve it: the full weights, and then any adapter."""
        return [self.base, self] if self.base else [self]

    @property
    def folders(self) -> set[str]:
        """The store's folders that it needs."""
        return {file.folder for part in self.parts for file in part.files}
