"""One command's channel on our own connection (RFC 4254), with no waiting that the protocol does not force."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Callable

from psync.errors import LinkLost
from psync.link.encoding import Fields, strings, uint32
from psync.link.process import printable
from psync.link.streams import STDERR_TAIL, ChannelRefused, Receiver
from psync.link.transport import MAX_DATA, Transport

OPEN, OPENED, REFUSED, WINDOW_ADJUST, DATA, STDERR, EOF, CLOSE, REQUEST, SUCCESS, FAILURE = range(90, 101)

# sshd reads as far ahead as the window allows, into a buffer that it copies whole each time that it grows. With a
# window far above what TCP could carry, that took most of its processor time. So the window follows the flow.
_LEAST_WINDOW, _MOST_WINDOW = 768 << 10, 1 << 30
# Small enough to stay in the processor's cache from encryption to the socket, and to let channels take turns.
_TURN = 256 * 1024
# OpenSSH opens a session with no window and grants 2 MiB on starting the command. It handles packets in order, so
# data right behind the request is within that grant, a round trip before we hear of it.
_OPENSSH_CREDIT = 1 << 20


class Channel:
    def __init__(self, transport: Transport, number: int, rtt: Callable[[], float]) -> None:
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.finished = False
        self._transport = transport
        self._number = number
        self._receiver: Receiver | None = None
        self._peer = self._window = self._step = self._credit = 0
        self._rtt = rtt
        self._granted = _LEAST_WINDOW  # what the server may still send
        self._round_ends, self._in_round, self._last_round = 0.0, 0, 0
        self._unsent: deque[memoryview] = deque()
        self._input_closed = self._close_sent = False
        self._status: int | None = None
        self._stderr = b""
        transport.add(number)

    def ask_to_open(self) -> None:
        self._transport.send(OPEN, strings(b"session") + uint32(self._number, _LEAST_WINDOW, MAX_DATA))

    def start(self, kind: bytes, command: bytes, environment: dict[bytes, bytes], receiver: Receiver) -> None:
        self._receiver = receiver
        for name, value in environment.items():
            self._send(REQUEST, strings(b"env") + b"\0" + strings(name, value))
        self._send(REQUEST, strings(kind) + b"\1" + strings(command))
        if self._transport.is_openssh and self._window == 0:
            self._window = self._credit = _OPENSSH_CREDIT

    def write(self, data: bytes) -> None:
        if data and not self._input_closed:
            self._unsent.append(memoryview(data))
            while self.send_some():
                pass

    @property
    def unsent(self) -> int:
        return sum(map(len, self._unsent))

    def hold(self, held: bool) -> None:
        self._transport.hold(self._number, held and not self._close_sent)

    def close(self) -> None:
        if not self._input_closed:
            self._drop_input()
            self._send(EOF)

    def send_some(self) -> bool:
        """Take one turn on the socket; whether anything was sent."""
        if not self._unsent or self._window <= 0 or not self._transport.can_send:
            return False
        data = self._unsent.popleft()
        count = min(len(data), self._window, _TURN)
        if count < len(data):
            self._unsent.appendleft(data[count:])
        self._window -= count
        self._transport.send_data(self._peer, data[:count], self._step)
        return True

    def data_received(self, data: bytes) -> None:
        self._consumed(len(data))
        if data and self._receiver:
            self._receiver.data_received(data)

    def window_grew(self, count: int) -> None:
        self._window += count - self._credit
        self._credit = 0
        while self.send_some():
            pass

    def packet_received(self, kind: int, fields: Fields) -> None:
        if kind == WINDOW_ADJUST:
            self.window_grew(fields.uint32())
        elif kind == DATA:
            self.data_received(fields.string())
        elif kind == STDERR:
            _type, text = fields.uint32(), fields.string()
            self._consumed(len(text))
            self._stderr = (self._stderr + text)[-STDERR_TAIL:]
        elif kind == REQUEST:
            self._requested(fields)
        elif kind == OPENED:
            self._peer, self._window, self._step = fields.uint32(), fields.uint32(), min(fields.uint32(), MAX_DATA)
            if not self._step:
                raise ValueError("the server allows no data in a packet")
            if self.opened.done():  # the caller gave up
                self.hang_up()
            else:
                self.opened.set_result(None)
        elif kind == REFUSED:
            _code, reason = fields.uint32(), fields.text()
            self.finish(ChannelRefused(printable(reason)))
        elif kind == FAILURE:
            self._status, self._stderr = 255, b"the server refused the request"
            self.hang_up()
        elif kind == CLOSE:
            self.hang_up()
            self.finish(ChannelRefused("the server closed the channel"))

    def hang_up(self) -> None:
        self._drop_input()
        self._send(CLOSE)
        self._close_sent = True
        self.hold(False)

    def finish(self, error: Exception) -> None:
        """The channel is gone. `error` is for a caller who still waits for it to open."""
        self.finished = self._close_sent = True
        self.hold(False)
        self._drop_input()
        if not self.opened.done():
            self.opened.set_exception(error)
            self.opened.exception()  # nobody may be waiting, which asyncio would log
        elif self._receiver:
            if self._status is None and isinstance(error, LinkLost):  # as ssh would say it
                self._stderr += f"{error}\n".encode(errors="replace")
            self._receiver.stream_closed(self._status, self._stderr)

    def _requested(self, fields: Fields) -> None:
        name, wants_reply = fields.string(), fields.flag()
        if name == b"exit-status":
            self._status = fields.uint32()
        elif name == b"exit-signal":
            self._status = 128 + signal.Signals.__members__.get(f"SIG{fields.text()}", 127)
        if wants_reply:
            self._send(FAILURE)

    def _consumed(self, count: int) -> None:
        if (now := time.monotonic()) > self._round_ends:
            self._round_ends, self._in_round, self._last_round = now + max(self._rtt(), 0.002), 0, self._in_round
        self._in_round += count
        self._granted -= count
        flow = max(self._in_round, self._last_round)
        wanted = min(max(flow + flow // 8 + _LEAST_WINDOW // 2, _LEAST_WINDOW), _MOST_WINDOW)
        if wanted - self._granted >= wanted // 16:
            self._send(WINDOW_ADJUST, uint32(wanted - self._granted))
            self._granted = wanted

    def _drop_input(self) -> None:
        self._input_closed = True
        self._unsent.clear()

    def _send(self, kind: int, body: bytes = b"") -> None:
        if not self._close_sent:
            self._transport.send(kind, uint32(self._peer) + body)
