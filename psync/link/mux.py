"""Starts commands through an OpenSSH master's control socket (PROTOCOL.mux in OpenSSH's source).

Speaking to the socket saves an ssh process for each stream, and tells a refused session from a failed command.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Mapping

from psync.errors import Exit, LinkLost
from psync.link.encoding import Fields, strings, uint32
from psync.link.process import PipeStream, printable
from psync.link.streams import ChannelRefused, Receiver, Stream, TcpInfo

_HELLO, _VERSION = 0x00000001, 4
_NEW_SESSION = 0x10000002
_EXIT_MESSAGE = 0x80000004
_SESSION_OPENED = 0x80000006
_NO_ESCAPE_CHARACTER = 0xFFFFFFFF


class MuxConnection:
    """The sessions that psync has on one master. The master ends a session when its control connection closes."""

    def __init__(self, path: str, label: str, environment: Mapping[str, str]) -> None:
        self._path = path
        self._label = label
        self._environment = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
        self._sessions: dict[asyncio.Task[None], tuple[socket.socket, PipeStream]] = {}
        self._closed = False

    async def open(self, command: str, receiver: Receiver, first: bytes = b"", subsystem: bool = False) -> Stream:
        loop = asyncio.get_running_loop()
        control, stream = socket.socket(socket.AF_UNIX), PipeStream(receiver)
        control.setblocking(False)
        no_terminal_x11_or_agent = uint32(0, 0, 0)
        request = uint32(_NEW_SESSION, 0) + strings(b"") + no_terminal_x11_or_agent
        request += uint32(subsystem, _NO_ESCAPE_CHARACTER) + strings(b"", os.fsencode(command), *self._environment)
        try:
            try:
                await loop.sock_connect(control, self._path)
                await _receive(control)
                await loop.sock_sendall(control, strings(uint32(_HELLO, _VERSION), request))
                for end in stream.far_ends:
                    os.set_blocking(end, False)  # the master serves all its sessions from one thread
                    socket.send_fds(control, [b"\0"], [end])
                reply = await _receive(control)
                if self._closed:
                    raise EOFError
            except (OSError, EOFError):
                raise LinkLost(Exit.SSH, f"the connection to {self._label} was lost") from None
            kind, _request_id = reply.uint32(), reply.uint32()
            if kind != _SESSION_OPENED:
                raise ChannelRefused(printable(reply.text()))
        except BaseException:
            control.close()
            stream.discard()
            raise
        stream.start(first)
        watcher = loop.create_task(self._watch(control, stream, subsystem))
        self._sessions[watcher] = control, stream
        watcher.add_done_callback(lambda done: self._sessions.pop(done)[0].close())
        return stream

    async def open_sftp(self, receiver: Receiver, first: bytes = b"") -> Stream:
        return await self.open("sftp", receiver, first, subsystem=True)

    async def _watch(self, control: socket.socket, stream: PipeStream, subsystem: bool) -> None:
        status = None
        with contextlib.suppress(OSError, EOFError):
            while True:  # closing our end early would make the master drop the output that it still holds
                message = await _receive(control)
                if message.uint32() == _EXIT_MESSAGE:
                    _session_id, status = message.uint32(), message.uint32()
        # The master ends a refused subsystem without a status, just as when its link dies.
        stream.exited(255 if status is None and subsystem and await self._master_lives() else status)

    async def _master_lives(self) -> bool:
        with socket.socket(socket.AF_UNIX) as control:
            control.setblocking(False)
            try:
                await asyncio.get_running_loop().sock_connect(control, self._path)
                await _receive(control)
            except (OSError, EOFError):
                return False
        return True

    def tcp_info(self) -> TcpInfo | None:
        return None

    def set_congestion(self, name: str) -> bool:
        return False

    def close(self) -> None:
        self._closed = True
        for watcher, (_, stream) in self._sessions.items():
            if not watcher.get_loop().is_closed():
                watcher.cancel()
                stream.abandon()


async def _receive(control: socket.socket) -> Fields:
    return Fields(await _exactly(control, Fields(await _exactly(control, 4)).uint32()))


async def _exactly(control: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        piece = await asyncio.get_running_loop().sock_recv(control, count - len(data))
        if not piece:
            raise EOFError
        data += piece
    return data
