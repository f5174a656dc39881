"""--list-only: the source's entries, and nothing else."""

import contextlib
import stat

from psync.agent.entries import join
from psync.agent.messages import BARE, SourceInfo
from psync.coordinator.compare import entries_of
from psync.coordinator.ledger import Ledger
from psync.coordinator.march import March, Pair
from psync.engines.ends import Source
from psync.events import Diff, Message


def report_sources(info: SourceInfo, ledger: Ledger) -> None:
    for path, fault in info.faults:
        ledger.tell(Message("error", fault.text, path))
    for path in info.skipped:
        ledger.tell(Message("notice", "skipping directory", path))


async def list_source(source: Source, prunes: bool, ledger: Ledger) -> None:
    async def choose(pairs: list[Pair]) -> None:
        for pair in pairs:
            pair.listed = True

    source.source_walk.start("sha256", b"")
    async with contextlib.aclosing(March(source.source_walk, None, lambda *_: False, choose, prunes).pairs()) as pairs:
        async for pair in pairs:
            assert pair.source
            ledger.found(pair.source)
            for name, fault in pair.source.faults:
                ledger.source_fault(join(pair.path, name), fault)
            entries = [] if pair.source.flags & BARE else [pair.source.entry]
            ledger.changed("list", pair.path, entries, [Diff.NONE] * len(entries))
            for entry in entries_of(pair.source_pages):
                if not stat.S_ISDIR(entry.mode):
                    ledger.changed("list", pair.path, [entry], [Diff.NONE])
