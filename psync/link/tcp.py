"""Our own sockets: connecting, and what the kernel knows about them."""

import asyncio
import contextlib
import socket
import struct
import sys

from psync.errors import Exit, LinkLost, PsyncError
from psync.link.settings import Settings
from psync.link.streams import TcpInfo

_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
_HEAD_START = 0.25  # seconds that one address gets before the next is tried too (RFC 8305)

# From Linux's struct tcp_info: rtt, total_retrans, bytes_acked, bytes_received, segs_out, segs_in, min_rtt, rcv_ooopack
_TCP_INFO = struct.Struct("=68xI28xI16xQQII4xI72xI")


async def dial(settings: Settings) -> socket.socket:
    loop = asyncio.get_running_loop()
    family = _FAMILIES.get(settings.get("addressfamily"), socket.AF_UNSPEC)
    try:
        addresses = await loop.getaddrinfo(settings.hostname, settings.port, family=family, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        passing = isinstance(error, socket.gaierror) and error.errno == socket.EAI_AGAIN
        message = f"cannot find the host {settings.hostname}: {error.args[-1]}; check its name"
        raise (LinkLost if passing else PsyncError)(Exit.SSH, message) from None

    attempts: set[asyncio.Task[socket.socket]] = set()
    failure: BaseException | None = None
    try:
        while addresses or attempts:
            if addresses:
                kind, _, _, _, address = addresses.pop(0)
                attempts.add(loop.create_task(_connect(kind, address)))
            wait = _HEAD_START if addresses else None
            done, _ = await asyncio.wait(attempts, timeout=wait, return_when=asyncio.FIRST_COMPLETED)
            for attempt in done:
                attempts.remove(attempt)
                if (failure := attempt.exception()) is None:
                    return attempt.result()
    finally:
        for attempt in attempts:
            if not attempt.cancel() and attempt.exception() is None:
                attempt.result().close()
    assert failure
    raise failure


async def _connect(family: int, address: tuple[object, ...]) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


def acknowledge(sock: socket.socket) -> None:
    """Send the ACK now. During a login, sshd's next reply waits for it, which a delayed ACK makes 40 ms longer."""
    with contextlib.suppress(OSError, AttributeError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def read_info(sock: socket.socket) -> TcpInfo | None:
    if sys.platform != "linux":
        return None
    try:
        raw = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        congestion = _congestion(sock)
    except OSError:
        return None
    # An older kernel's struct is shorter.
    rtt, resent, acked, received, sent, arrived, min_rtt, disordered = _TCP_INFO.unpack(
        raw.ljust(_TCP_INFO.size, b"\0")
    )
    return TcpInfo(rtt / 1e6, (min_rtt or rtt) / 1e6, acked, received, sent, resent, arrived, disordered, congestion)


def set_congestion(sock: socket.socket, name: str) -> bool:
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name.encode())
        return _congestion(sock) == name
    except (OSError, AttributeError):
        return False


def _congestion(sock: socket.socket) -> str:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).partition(b"\0")[0].decode()
