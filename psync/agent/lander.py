"""--direct, at the destination: the next frame on a socket is written where the coordinator has said."""

from __future__ import annotations

from typing import Callable

from . import frames, meter
from .frames import Frame
from .messages import Batch, Coding, Fault, Landed, Large, Notes, Stamp, fault
from .partials import Partials
from .shapes import shape_of
from .sockets import Reply, Sockets
from .writer import Writer


class Lander:
    """`land` and `land_spans` answer a second time, with a Landed, once the data is written."""

    NEEDS = ("sockets", "writer", "partials", "post")
    REQUESTS = ("watch", "land", "land_spans")

    def __init__(
        self, sockets: Sockets, writer: Writer, partials: Partials, post: Callable[[Callable[[], None]], None]
    ) -> None:
        self._sockets = sockets
        self._writer = writer
        self._partials = partials
        self._post = post
        self._watchers: dict[bytes, Reply] = {}

    def watch(self, token: bytes, reply: Reply) -> None:
        """Comes before each `land`, and answers a second time when that batch is committed."""
        self._watchers[token] = reply

    def land(self, token: bytes, batch: Batch, coding: Coding, reply: Reply) -> None:
        committed: Callable[[list[Fault]], None] = self._watchers.pop(token)

        def write(frame: Frame) -> Landed:
            notes: Notes = shape_of("Notes", __name__).build(frame.value)
            self._writer.write(batch, notes, coding, frame.body, committed)
            return Landed(len(frame.body), notes=notes)

        self._expect(token, write, reply)

    def land_spans(
        self, token: bytes, file: Large, spans: list[tuple[int, int]], coding: Coding, only: Stamp | None, reply: Reply
    ) -> None:
        def write(frame: Frame) -> Landed:
            if frame.kind == frames.FAILURE:
                return Landed(0)
            stamp: Stamp = shape_of("Stamp", __name__).build(frame.value)
            if only in (None, stamp):
                self._partials.write_spans(file, spans, coding, frame.body)
            return Landed(len(frame.body), stamp=stamp)

        self._expect(token, write, reply)

    def _expect(self, token: bytes, write: Callable[[Frame], Landed], reply: Reply) -> None:
        def take(frame: Frame | str) -> None:
            try:
                with meter.timing():
                    landed = Landed(0, broken=frame) if isinstance(frame, str) else write(frame)
            except OSError as error:
                landed = Landed(0, fault=fault(0, error, "write"))
            reply(landed)

        self._sockets.wire(token).expect(lambda frame: self._post(lambda: take(frame)))
