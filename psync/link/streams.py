"""The contract between the ways of reaching a host and the code that uses them."""

from dataclasses import dataclass
from typing import Protocol

STDERR_TAIL = 8192


class Receiver(Protocol):
    def data_received(self, data: bytes) -> None:
        """Called with each piece of the command's stdout."""

    def stream_closed(self, status: int | None, stderr: bytes) -> None:
        """Called once, last: the exit status (None if the link died first) and the tail of stderr."""


class Stream(Protocol):
    """A running command's stdin."""

    def write(self, data: bytes) -> None:
        """Never blocks, and does nothing once closed. The caller bounds what is in flight."""

    @property
    def unsent(self) -> int:
        """Bytes that were written and still wait here."""

    def hold(self, held: bool) -> None:
        """Stop or resume the command's output. This may hold up the other streams of its connection."""

    def close(self) -> None:
        """End the command's input and drop what is unsent; its output still arrives. May be called twice."""


@dataclass(frozen=True)
class TcpInfo:
    rtt: float  # seconds, smoothed
    min_rtt: float
    bytes_acked: int
    bytes_received: int
    segments_sent: int
    segments_resent: int
    segments_received: int
    segments_out_of_order: int
    congestion: str


class ChannelRefused(Exception):
    """The connection lives, but takes no more channels (MaxSessions)."""


class Connection(Protocol):
    """One login."""

    async def open(self, command: str, receiver: Receiver, first: bytes = b"") -> Stream:
        """Run `command` in the login shell, with `first` already on its stdin. Raises ChannelRefused or LinkLost."""

    async def open_sftp(self, receiver: Receiver, first: bytes = b"") -> Stream:
        """Start an SFTP server. If there is none, the stream closes with a status."""

    def tcp_info(self) -> TcpInfo | None:
        """None unless our own socket leads straight to the host, on a system that tells."""

    def set_congestion(self, name: str) -> bool:
        """Choose the congestion control of what we send; whether it took effect."""

    def close(self) -> None:
        """Drop the connection and all its streams, without waiting. May be called twice."""
