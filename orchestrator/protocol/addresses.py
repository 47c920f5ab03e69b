"""A policy's address, `/policies/{name}`, and the names by which the whole fleet knows the adapters under it."""

from typing import NamedTuple

from orchestrator.protocol.policies import DEFAULT, RESERVED_NAMES, SEPARATOR, UNDER_ADDRESS, owner_key, policy_key


class Address(NamedTuple):
    key: str
    """The policy's key in the fleet state."""
    served_name: str

    @property
    def name(self) -> str:
        return self.key or RESERVED_NAMES[0]

    def owns(self, name: str | None, policy_id: str = UNDER_ADDRESS) -> bool:
        """Return whether a policy of the fleet is the address's own or an adapter under it, or without an id may be."""
        key = policy_key(name, self.served_name)
        return self.key in (key, owner_key(key, policy_id))

    def inner(self, name: str | None) -> str:
        """Return the key that a name has at this address, where the policy itself is the default one."""
        while name and name.startswith(prefix := self.name + SEPARATOR):
            name = name.removeprefix(prefix)
        key = policy_key(name, self.served_name)
        return DEFAULT if key == self.key else key

    def outer(self, name: str | None) -> str:
        """Return the fleet's name for one that was given at this address."""
        key = self.inner(name)
        return self.name if key == DEFAULT else self.name + SEPARATOR + key
