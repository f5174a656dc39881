"""Chooses how hard to compress: harder while the link limits, and less while a processor does."""

from psync.tune.evidence import Reading
from psync.tune.facts import Facts

OFF = 0
# Each level, and about how many bytes of text a second one core compresses at it.
_SPEEDS = {"zstd": {1: 290e6, 3: 210e6, 6: 70e6, 9: 45e6}, "zlib": {1: 100e6, 3: 60e6, 6: 25e6}}
_GRUDGE = 30.0  # seconds before a step that was taken back is tried again


class Compression:
    def __init__(self, compressor: str) -> None:
        self._speeds = _SPEEDS.get(compressor, {})
        self._levels = [OFF, *self._speeds]
        self.level = 1 if self._speeds else OFF
        self._left: dict[int, float] = {}  # when each level was last given up

    def observe(self, now: float, reading: Reading, facts: Facts) -> bool:
        """Whether the level changed."""
        if not self._speeds or not reading.saturated or (self.level and reading.wire > 0.9 * reading.content):
            return False  # what does not shrink is sent as it is, after a look at a sample
        cause, at = reading.cause(facts), self._levels.index(self.level)
        if cause == "processor" and at:
            level = self._levels[at - 1]
            # Plain bytes need a link with room to spare, and only a short one is likely to have it.
            if level == OFF and (facts.is_long or self._is_recent(OFF, now)):
                return False
        elif cause in ("link", "loss", "window", "--bwlimit") and at + 1 < len(self._levels):
            level = self._levels[at + 1]
            cores = min(facts.sender.cores or 1, reading.shape.lanes)
            has_time = reading.content < 0.3 * cores * self._speeds[level] and reading.source.machine < 0.6
            # Until the agents have reported, busy processors look like a full link.
            is_sure = reading.source.working or reading.is_queued(facts) or cause != "link"
            if at and (self._is_recent(level, now) or not (has_time and is_sure)):
                return False
        else:
            return False
        self._left[self.level], self.level = now, level
        return True

    def _is_recent(self, level: int, now: float) -> bool:
        return level in self._left and now - self._left[level] < _GRUDGE
