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

    # sshd leaves Nagle's algorithm on during a login, so each small reply that follows another costs a round trip.
    # Requests sent ahead of their turn let its replies travel together. OpenSSH takes them in order.
    may_guess: bool = True  # whether to begin the usual key exchange unasked; not once that has failed
    early_kex: str | None = None  # the key exchange that the first login agreed on
    early_channel: bool = True  # whether to ask for a channel right behind the last key; not once that has failed
