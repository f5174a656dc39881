"""--direct, at the source: each request puts exactly one frame on a socket, so both ends stay in step."""

from __future__ import annotations

from . import frames, meter
from .messages import Batch, Coding, Large, Stamp
from .reader import Reader
from .sockets import Sockets


class Shipper:
    NEEDS = ("sockets", "reader")
    REQUESTS = ("ship", "ship_spans")

    def __init__(self, sockets: Sockets, reader: Reader) -> None:
        self._sockets = sockets
        self._reader = reader

    def ship(self, token: bytes, batch: Batch, coding: Coding) -> None:
        with meter.timing():
            self._sockets.wire(token).send(frames.REPLY, *self._reader.read(batch, coding))

    def ship_spans(
        self, token: bytes, file: Large, spans: list[tuple[int, int]], coding: Coding, only: Stamp | None
    ) -> None:
        wire = self._sockets.wire(token)
        try:
            with meter.timing():
                stamp, body = self._reader.read_spans(file, spans, coding)
        except OSError:
            wire.send(frames.FAILURE, None)
            raise
        wire.send(frames.REPLY, stamp, body if only in (None, stamp) else ())
