"""Sorts the files to be sent by what the destination may have of them: an old version, another name, or nothing."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from psync.agent.entries import Entry, join
from psync.coordinator.context import Context
from psync.coordinator.plan import Chunk
from psync.coordinator.renames import LEAST_MOVED
from psync.coordinator.spool import Spool
from psync.coordinator.worth import LEAST_EDITED, Worth
from psync.events import Diff

# patch: a delta against the old version. recover: a copy of a file with another name.
Way = Literal["send", "patch", "recover"]
_PLAIN_PATIENCE = 0.03  # the share of their sending time that new files wait for the plan, with no sign of a rename
_DISPROOF = 8 << 20  # bytes of new files without a candidate


@dataclass
class Sorted(Chunk):
    way: Way = "send"
    bases: dict[bytes, list[bytes]] = field(default_factory=dict)  # for `recover`: paths, by the entry's name

    @classmethod
    def empty(cls, chunk: Chunk, way: Way) -> "Sorted":
        return cls(**{**vars(chunk), "entries": [], "diffs": [], "way": way, "bases": {}})

    def add(self, entry: Entry, diff: Diff) -> "Sorted":
        self.entries.append(entry)
        self.diffs.append(diff)
        return self

    def bases_of(self, entry: Entry) -> list[bytes]:
        return [join(self.directory, entry.name)] if self.way == "patch" else self.bases.get(entry.name, [])


class Reuse:
    """An old name may come late in the walk, so new files are held until the plan is complete or patience ends."""

    def __init__(self, context: Context) -> None:
        self.worth = Worth(context.options, context.opened, context.pool)
        self.held: Spool[Sorted] = Spool()
        self._plan, self._leftovers = context.plan, context.leftovers
        self._held_since = 0.0
        self._ever_held = self._edited = self._nominated = self._unknown = 0
        self._settled = Counter[str]()
        context.pool.doubtful = self.doubtful

    def doubtful(self) -> int:
        """Bytes of the plan that will probably not have to cross."""
        if not self.worth:
            return 0
        leftovers = self._leftovers
        planned = self._plan.complete.is_set()
        all_sorted = planned and not self._plan.work  # the forecasts are no longer needed
        edited, fresh = (self._edited, self._ever_held) if all_sorted else (leftovers.edited, leftovers.fresh)
        moved = self._nominated
        if leftovers.is_wanted and self._unknown <= _DISPROOF + moved:
            more_may_come = leftovers.has_folders and not planned
            moved = max(moved, min(fresh - self._unknown, fresh if more_may_come else leftovers.size))
        return max(edited - self._settled["patch"], 0) + max(moved - self._settled["recover"], 0)

    def settle(self, way: str, size: int) -> None:
        """So many bytes are no longer in doubt."""
        self._settled[way] += size

    @property
    def patience(self) -> float:
        """Seconds for which the held files may still wait."""
        if self._plan.complete.is_set():
            return 0
        sending = self._ever_held / self.worth.rate
        allowed = 1 + sending if self._leftovers.has_folders else _PLAIN_PATIENCE * sending
        return max(self._held_since + allowed - time.monotonic(), 0)

    def sort(self, chunk: Chunk) -> list[Chunk]:
        if chunk.kind != "send" or isinstance(chunk, Sorted) or not self.worth:
            return [chunk]
        new, renames = Diff.NEW, self._leftovers.is_wanted
        if not renames and chunk.diffs.count(new) == len(chunk.diffs):
            return [chunk]
        plain, edited, fresh = (Sorted.empty(chunk, way) for way in ("send", "patch", "recover"))
        for entry, diff in zip(chunk.entries, chunk.diffs, strict=True):
            if diff is new:
                (fresh if renames and entry.size >= LEAST_MOVED else plain).add(entry, diff)
            else:
                (edited if entry.size >= LEAST_EDITED else plain).add(entry, diff)
        self._edited += sum([entry.size for entry in edited.entries])
        if fresh.entries:
            self._ever_held += sum([entry.size for entry in fresh.entries])
            self._held_since = self._held_since or time.monotonic()
            self.held.put(fresh, len(fresh.entries))
        return [part for part in (plain, edited) if part.entries]

    def release(self) -> list[Chunk]:
        """The next of the held files, with whatever candidates are known by now."""
        chunk = self.held.take()
        if not (self._leftovers.size and self.worth):
            chunk.way = "send"
            self._unknown += sum([entry.size for entry in chunk.entries])
            return [chunk]
        plain, moved = Sorted.empty(chunk, "send"), Sorted.empty(chunk, "recover")
        for entry, diff in zip(chunk.entries, chunk.diffs, strict=True):
            if bases := self._leftovers.candidates(chunk.directory, entry):
                moved.add(entry, diff).bases[entry.name] = bases
                self._nominated += entry.size
            else:
                plain.add(entry, diff)
                self._unknown += entry.size
        return [part for part in (plain, moved) if part.entries]
