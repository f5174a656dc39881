"""One run of a job with `keep`.

The next snapshot starts as a hard-linked clone of the last, and is then mirrored like any destination. So only
differences cross the link, renamed files are found, and a file that cannot be read keeps its last good copy.
--link-dest makes the sync replace a file whose metadata differs, rather than change the inode that it shares.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from typing import Literal

from psync.agent.snapshots import UNFINISHED, Contents, Marker
from psync.agent.sources import has_wildcard, parse_source
from psync.coordinator.run import run_sync
from psync.engines.choose import unsupported
from psync.errors import Exit, PsyncError
from psync.events import Counts, Event, Listener, Message, Summary
from psync.jobs.config import Job
from psync.jobs.front import Sync
from psync.jobs.retention import expired
from psync.jobs.store import NEEDS_NATIVE, Store
from psync.options import Location, Options
from psync.state.history import MOST_FAILURES, SUCCESSES, spelled
from psync.state.memory import recall, remember

_REFUSED = {
    "remove_source_files": "retention would in time remove the only copy",
    "inplace": "snapshots share their files",
    "partial_dir": "the unfinished snapshot holds the partial files",
    "backup": "the earlier snapshots are the backups",
    "keep_dirlinks": "it writes outside the snapshot",
    "files_from": "files that leave the list would stay in every snapshot; use --include-from",
    **dict.fromkeys(("update", "existing", "ignore_existing"), "the snapshot would differ from the source"),
}


def check(sync: Sync) -> None:
    """Refuses what cannot give a true snapshot."""
    options = sync.options
    for name, reason in _REFUSED.items():
        if getattr(options, name) not in (None, False):
            raise PsyncError(Exit.USAGE, f"keep and --{name.replace('_', '-')} conflict: {reason}")
    if not (options.recursive and options.times):
        raise PsyncError(Exit.USAGE, "keep needs -r and -t, to tell which files are unchanged; add -a to args")
    if sync.dest and sync.dest.host:
        named = [] if options.engine in ("auto", "native") else [f"--engine={options.engine}"]
        for flag in named + unsupported("native", options, is_source=False):
            raise PsyncError(Exit.UNSUPPORTED, f"keep and {flag} conflict: {NEEDS_NATIVE}")
    for source, top in zip(sync.sources, _tops(sync.sources, options), strict=True):
        if source.host and (has_wildcard(source.path) or top.startswith(b"~")):
            raise PsyncError(
                Exit.USAGE, f"keep needs each source spelled out, and the server expands {spelled(source)}"
            )


def _tops(sources: Sequence[Location], options: Options) -> list[bytes]:
    """Where each source lands in a snapshot."""
    return [parse_source(source.path, options.relative)[1] for source in sources]


class Snapshotter:
    def __init__(self, job: Job, sync: Sync, dest: Location, listener: Listener) -> None:
        self.published: str | None = None
        self.summary: Summary | None = None  # of the sync, once there has been one
        self._keep = job.keep or {}
        self._sources = sync.sources
        self._dest = dest
        self._listener = listener
        self._failed: dict[str, None] = {}
        self._tops = _tops(sync.sources, sync.options)
        # What cannot be read is spared in any case. But where sources merge, a missing one's files look deleted.
        merged = len(self._tops) > 1 and (b"" in self._tops or len(set(self._tops)) < len(self._tops))
        self._options = replace(
            sync.options,
            engine="native" if dest.host else sync.options.engine,
            delete=sync.options.delete or "after",
            delete_excluded=True,
            ignore_errors=not merged,
        )

    async def run(self, settle_for_partial: bool) -> Summary:
        """Raises PsyncError if anything but the sync fails."""
        options, began = self._options, datetime.now().astimezone()
        with ExitStack() as stack:
            store = Store(self._dest, options, stack)
            contents = self._vetted(await store.open())
            if options.dry_run:
                return await self._rehearse(contents, self._listener)
            if contents.exists:
                contents = self._vetted(await store.lock())
            limited = options.max_change or options.max_delete is not None
            if (limited and contents.markers) or (options.require_mount and not contents.exists):
                trial = await self._rehearse(contents, Listener(lambda event: None))  # the run repeats its messages
                if trial.error:
                    return Summary(trial.found, Counts(), Counts(), trial.exit_code, trial.error)
            if not contents.exists:
                contents = await store.lock()
            remember("snapshots", ascii(spelled(self._dest)), True)

            latest = contents.markers[-1].name if contents.markers else None
            await store.begin(latest, self._tops)
            summary = self.summary = await self._fill(contents.root, latest)
            partial = summary.exit_code == Exit.PARTIAL and not summary.error and summary.found.total > 0
            if summary.exit_code in SUCCESSES or (partial and settle_for_partial):
                if store.is_lost:  # the sync outlived a break in the link
                    await store.open()
                    contents = await store.lock(options.timeout or 0)  # the lost agent holds it until it times out
                await self._publish(store, contents, began, summary)
            return summary

    def _tell(self, level: Literal["info", "warning"], text: str) -> None:
        self._listener.on_event(Message(level, text))

    def _vetted(self, contents: Contents) -> Contents:
        folder = spelled(self._dest)
        if contents.later:
            raise PsyncError(Exit.UNSUPPORTED, f"a later release made the snapshots in {folder}; upgrade psync")
        if not contents.exists and recall("snapshots", ascii(folder)) and not self._options.accept_mount_change:
            raise PsyncError(
                Exit.GUARD,
                f"{folder} held snapshots, and now has none; nothing was changed. Is its disk mounted? "
                "To start afresh, run once with --accept-mount-change",
            )
        return contents

    def _inside(self, root: bytes, name: bytes) -> Location:
        return replace(self._dest, path=os.path.join(root, name, b""))

    async def _rehearse(self, contents: Contents, listener: Listener) -> Summary:
        """A dry run against the latest snapshot, which is what the limits on change are about."""
        name = contents.markers[-1].name.encode() if contents.markers else UNFINISHED
        options = replace(self._options, dry_run=True, mkpath=True)
        return await run_sync(self._sources, self._inside(contents.root, name), options, listener)

    async def _fill(self, root: bytes, latest: str | None) -> Summary:
        def on_event(event: Event) -> None:
            if isinstance(event, Message) and event.level == "error" and len(self._failed) < MOST_FAILURES:
                self._failed[os.fsdecode(event.path or b".")] = None
            self._listener.on_event(event)

        earlier = (os.path.join(root, latest.encode()),) if latest else ()
        options = replace(self._options, link_dest=earlier + self._options.link_dest, max_change=None, max_delete=None)
        listener = Listener(on_event, self._listener.wants_changes)
        return await run_sync(self._sources, self._inside(root, UNFINISHED), options, listener)

    async def _publish(self, store: Store, contents: Contents, began: datetime, summary: Summary) -> None:
        marker = Marker(
            name=began.strftime("%Y-%m-%dT%H%M%S"),
            serial=contents.markers[-1].serial + 1 if contents.markers else 1,
            time=began.isoformat(timespec="seconds"),
            complete=summary.exit_code in SUCCESSES,
            files=summary.found.total - summary.found.dirs,
            size=summary.total_bytes,
            errors=summary.errors,
            failed=list(self._failed) if summary.errors else [],
        )
        self.published = await store.publish(marker)
        if marker.complete:
            self._tell("info", f"published the snapshot {self.published}")
        else:
            self._tell("warning", f"the snapshot {self.published} is partial: what failed keeps its earlier copy")
        for name in contents.unreadable:
            self._tell("warning", f"the marker of the snapshot {name} is damaged, so it is kept; remove it by hand")
        for old in expired([*contents.markers, marker._replace(name=self.published)], self._keep):
            await store.remove(old.name)
            self._tell("info", f"removed the snapshot {old.name}")
