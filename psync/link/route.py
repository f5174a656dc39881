"""Everything that a login of our own needs to know. It travels to workers, so it holds only plain data."""

from dataclasses import dataclass

from psync.link.identities import Identity
from psync.link.known_hosts import KnownKeys
from psync.link.settings import Settings

CLIENT_VERSION = "psync"


@dataclass
class Route:
    label: str
    settings: Settings
    host_keys: KnownKeys
    timeout: float
    first_keys: list[str]  # tried before ssh_config's and the agent's
    accepted: list[Identity] | None = None  # the keys that the first login used
