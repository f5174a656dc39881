"""Turns the pairs of the march into a plan. Hard links, deletions and directory metadata are decided here alone."""

import asyncio
import contextlib
import errno
import stat
from collections.abc import Iterable

from psync.agent.entries import KIND, LEAVE, UMASKED, Entry, holds, join, split
from psync.agent.messages import BARE, EMPTY, IMPLIED, MOUNT, PARTIAL, THROUGH_LINK, TWINS, Batch, Folder
from psync.coordinator import guards
from psync.coordinator.compare import Comparer, pair_up
from psync.coordinator.context import Context
from psync.coordinator.hard_links import Leaders
from psync.coordinator.level import Level, Protection
from psync.coordinator.march import March, Pair
from psync.coordinator.plan import Chunk, Kind, Link, MirrorStep, Removal
from psync.coordinator.spelling import Spelling
from psync.events import Diff, Message

_CHUNK = 1000  # entries
_UNLISTED = Entry(b"", stat.S_IFDIR | 0o777 | UMASKED, LEAVE, LEAVE, 0, 0)
Paired = Iterable[tuple[Entry | None, Entry | None]]


class Planner:
    def __init__(self, context: Context, comparer: Comparer) -> None:
        self.again = False  # the destination was put in order for another pass, and this plan is void
        self._context = context
        self._options, self._plan, self._ledger = context.options, context.plan, context.ledger
        self._opened = opened = context.opened
        self._comparer = comparer
        self._protection = Protection(self._options, opened.source.roots[0].base, opened.dest.root)
        self._spelling = Spelling(opened.lane.dest, self._ledger, self._options.dry_run)
        self._leaders = Leaders()
        self._levels: list[Level] = []
        self._chunks: dict[tuple[Kind, bool], Chunk] = {}
        self._present = self._replaced = self._growth = self._freed = 0
        self._room = None if self._options.sparse or self._options.link_dest else opened.dest.free

    async def run(self) -> None:
        options, lane = self._options, self._opened.lane
        walks = lane.source.source_walk, lane.dest.dest_walk
        march = March(*walks, self._wants_extra, self._choose, options.prune_empty_dirs, bool(options.rules))
        with contextlib.closing(self._leaders):
            async with contextlib.aclosing(march.pairs()) as pairs:
                async for pair in pairs:
                    while self._levels and not holds(self._levels[-1].path, pair.path):
                        self._leave()
                    await self._visit(pair)
        while self._levels:
            self._leave()
        self._ledger.summary.space_needed = max(self._growth, 0)
        if not self.again:
            if options.max_change:
                guards.check_change(options.max_change, self._replaced, self._present)
            self._check_room(
                self._growth - self._freed * (options.delete in ("before", "during") and not options.backup)
            )

    def _wants_extra(self, folder: Folder, parent: Folder | None) -> bool:
        if folder.flags & (THROUGH_LINK | (MOUNT if self._options.one_file_system else 0)):
            return False
        return self._options.force or bool(self._options.delete) or self._context.leftovers.wants(folder)

    async def _choose(self, pairs: list[Pair]) -> None:
        sources, dests = [pair.source for pair in pairs if pair.source], [pair.dest for pair in pairs if pair.dest]
        await self._context.owners.learn(sources, dests)
        for pair in pairs:
            pair.listed = not (pair.source and pair.dest and self._comparer.agree(pair.source, pair.dest))
            if pair.source and pair.listed and not self._options.link_dest:
                self._plan.expected += max(pair.source.size - (pair.dest.size if pair.dest else 0), 0)
        self._context.nudge()

    async def _visit(self, pair: Pair) -> None:
        parent = self._levels[-1] if self._levels else None
        level = Level(pair.path, pair.dest, parent.filters if parent else self._protection.top)
        self._levels.append(level)
        if pair.source:
            self._ledger.found(pair.source)
        if pair.listed:
            self._context.leftovers.note(pair)
        if parent and (parent.skipped or split(pair.path)[1] in parent.spared):
            level.skipped = True
            return
        level.filters = self._protection.entering(level.filters, pair.path, pair.source, pair.dest)
        if pair.source:
            self._enter(level, parent, pair.source)
        elif parent:
            self._enter_extra(level, parent)
        if pair.dest and not level.skipped:
            await self._take_in(level, pair.dest)
        if pair.listed and not level.skipped:
            await self._compare(level, pair)

    def _enter(self, level: Level, parent: Level | None, source: Folder) -> None:
        options, old, name = self._options, level.dest, split(level.path)[1]
        for failed, fault in source.faults:
            self._ledger.source_fault(join(level.path, failed), fault)
            level.spared.add(failed)
            level.skipped |= not failed and fault.code == errno.ENOENT
            self._plan.may_delete &= fault.code == errno.ENOENT or options.ignore_errors
        whole = not source.flags & PARTIAL
        if asked := self._context.asked:
            if parent:
                asked.check(parent.path, name, True, asked.is_whole(parent.path))
            whole &= asked.is_whole(level.path)
        if parent and not old:
            level.skipped |= options.ignore_existing if name in parent.blocked else options.existing
        if level.skipped:
            return
        self._context.mounts.check_inner(source, old)
        level.deletes = whole and bool(options.delete)
        level.guarded = bool(source.flags & EMPTY) and not options.allow_empty_source
        level.guarded |= bool(parent and parent.guarded)  # another source may keep it from being empty

        if source.flags & BARE or (source.flags & IMPLIED and not options.implied_dirs) or not (parent or whole):
            level.want = _UNLISTED._replace(mode=0)
            step = MirrorStep(level.path, _UNLISTED, True, Diff.NEW if parent else None)
        else:
            level.want = self._comparer.want(source.entry, old and old.entry)
            diff = self._comparer.metadata_diff(level.want, old.entry) if old else Diff.NEW
            level.differs = bool(diff)
            step = MirrorStep(level.path, level.want, not old, diff)
        if not old:
            if parent:
                self._will_change(parent)
                self._replaced += name in parent.blocked
            level.changed = True
        if not old or level.differs:
            self._plan.add_step(step)

    def _enter_extra(self, level: Level, parent: Level) -> None:
        name = split(level.path)[1]
        level.in_the_way = name in parent.displaced
        level.doomed = level.deletes = level.in_the_way or (
            parent.deletes and not self._protection.protects(parent, name, True)
        )
        level.skipped = not level.doomed
        if level.doomed and parent.guarded:
            raise guards.empty_source(parent.path)

    async def _take_in(self, level: Level, dest: Folder) -> None:
        self._present += sum(dest.counts) - dest.counts[1]
        if dest.flags & MOUNT or dest.temps:  # the free space that was measured does not tell the whole story
            self._room = None
        if dest.faults and dest.entry.mode & 0o500 != 0o500 and not self._options.dry_run:
            opening = self._opened.lane.dest.make_directories(Batch.of([(level.path, [_UNLISTED._replace(name=b"_")])]))
            if not await opening:
                self.again = level.skipped = True
                return
        for name, fault in dest.faults:
            self._ledger.dest_fault(join(level.path, name), fault)
            level.spared.add(name)
            level.skipped |= not name
            level.stays = True
        if dest.temps:
            self._will_change(level)
            (self._plan.doomed_sweeps if level.doomed else self._plan.sweeps).put(level.path)

    def _will_change(self, level: Level) -> None:
        """Call before planning a change to a directory's entries."""
        if not level.changed and level.want and level.want.mode and (locked := self._locked(level)):
            self._plan.add_step(MirrorStep(level.path, locked, True, None))
        level.changed = True

    def _locked(self, level: Level) -> Entry | None:
        locked = level.dest and level.dest.entry.mode & 0o700 != 0o700 and not self._opened.dest.privileged
        return _UNLISTED if locked else None

    async def _compare(self, level: Level, pair: Pair) -> None:
        if pair.source and pair.source.flags & TWINS and (twins := self._spelling.twins(pair)):
            nearest = next((above.path for above in reversed(self._levels) if above.dest), None)
            if nearest is None:
                await self._plan.until_mirrored(1)
            level.spared |= await self._spelling.collisions(level.path, twins, nearest or b"")
        paired = self._paired(pair)
        if pair.source_pages and pair.dest_pages:
            paired = list(paired) if len(pair.source_pages) == len(pair.dest_pages) == 1 else paired
            aliases = await self._spelling.aliases(level.path, paired)
            paired = paired if isinstance(paired, list) else self._paired(pair)
            if await self._spelling.respell(level.path, aliases):
                self.again = level.skipped = True
                return
            level.spared.update(aliases)

        asked = self._context.asked
        whole = bool(asked and asked.is_whole(level.path))
        checks = asked if asked and (asked.filters or not whole) and not self._opened.dest.name else None
        extras: list[Entry] = []
        for count, (entry, old) in enumerate(paired, 1):
            if entry is None:
                assert old
                self._extra(level, old, extras)
            elif entry.name not in level.spared:
                if checks:
                    checks.check(level.path, entry.name, stat.S_ISDIR(entry.mode), whole)
                self._entry(level, entry, old)
            if count % _CHUNK == 0:
                self._hand_over(level, extras)
                extras = []
                await asyncio.sleep(0)
        self._hand_over(level, extras)

    def _paired(self, pair: Pair) -> Paired:
        if name := self._opened.dest.name:  # a lone file, whose copy takes another name
            entry = next((entry for entry, _ in pair_up(pair.source_pages, []) if entry), None)
            old = next((old for _, old in pair_up([], pair.dest_pages) if old and old.name == name), None)
            return [(entry._replace(name=name), old)] if entry and not stat.S_ISDIR(entry.mode) else []
        return pair_up(pair.source_pages, pair.dest_pages)

    def _extra(self, level: Level, old: Entry, extras: list[Entry]) -> None:
        is_dir = stat.S_ISDIR(old.mode)
        if not level.deletes:
            return
        if self._protection.protects(level, old.name, is_dir):
            level.stays = True
        elif level.guarded and old.name != b"lost+found":
            raise guards.empty_source(level.path)
        elif not is_dir:  # a directory has a pair of its own
            extras.append(old)

    def _entry(self, level: Level, entry: Entry, old: Entry | None) -> None:
        comparer, options, kind = self._comparer, self._options, entry.mode & KIND
        if kind == stat.S_IFDIR:
            if old and not stat.S_ISDIR(old.mode):
                level.blocked.add(entry.name)
            return
        refusal = None if kind == stat.S_IFREG else comparer.refusal(level.path, entry)
        if refusal or (comparer.is_choosy and comparer.passes_over(entry, old)):
            if refusal:
                self._ledger.tell(Message("notice", refusal, join(level.path, entry.name)))
            if old and stat.S_ISDIR(old.mode):
                level.spared.add(entry.name)
            return
        want = comparer.want(entry, old)
        verdict, diff = comparer.judge(want, old)
        late = old is not None and stat.S_ISDIR(old.mode)
        if late:
            level.displaced.add(entry.name)
        elif old and verdict in ("send", "place"):
            self._replaced += 1
        # Changing the metadata of a file that --link-dest has linked would change the earlier copies too.
        shared = bool(options.link_dest) and verdict == "touch"
        if shared:
            verdict = "send" if kind == stat.S_IFREG else "place"
        if entry.extra.inode and self._follows(level, want, old, diff, stays=verdict in ("same", "touch")):
            return
        if verdict == "same":
            if options.remove_source_files:
                self._plan.copied.put((level.path, [entry]))
            return
        if verdict == "send":
            self._growth += entry.size - (old.size if old and not options.backup else 0)
        job: Kind = "adopt" if options.link_dest and verdict != "touch" else verdict
        chunk = self._chunks.get((job, late))
        if chunk is None:
            self._will_change(level)
            temps = level.dest.temps if level.dest else []
            chunk = self._chunks[job, late] = Chunk(job, level.path, self._plan.mirror_steps, temps)
        chunk.entries.append(want)
        chunk.diffs.append(diff)

    def _follows(self, level: Level, want: Entry, old: Entry | None, diff: Diff, stays: bool) -> bool:
        """Whether an entry is a further name of a file that was met before."""
        assert want.extra.inode
        kept = old.extra.inode if old and stays else None
        leader = self._leaders.join(want.extra.inode, join(level.path, want.name), kept)
        if leader is None:
            return False
        if not (old and old.extra.inode and old.extra.inode == leader[1]):
            self._will_change(level)
            self._plan.links.put(Link(level.path, want, diff, leader[0]))
        elif self._options.remove_source_files:
            self._plan.copied.put((level.path, [want]))
        return True

    def _hand_over(self, level: Level, extras: list[Entry]) -> None:
        if self._options.delete not in ("before", "during"):
            self._check_room(self._growth)
        for (_, late), chunk in self._chunks.items():
            (self._plan.late if late else self._plan.work).put(chunk, len(chunk.entries))
            self._ledger.files_total += len(chunk.entries)
            if chunk.kind != "touch":
                self._ledger.bytes_total += sum([entry.size for entry in chunk.entries if stat.S_ISREG(entry.mode)])
        self._chunks = {}
        if extras:
            self._will_delete(level, extras)
            self._replaced += len(extras)
            self._freed += sum(entry.size for entry in extras)

    def _will_delete(self, level: Level, entries: list[Entry]) -> None:
        self._will_change(level)
        if locked := self._locked(level):
            self._plan.locked.put((level.path, locked))
        if entries:
            self._plan.removals.put(Removal(level.path, entries), len(entries))
        self._plan.deletions += len(entries)

    def _check_room(self, needed: int) -> None:
        if self._room is not None and needed > self._room:
            self._room, error = None, guards.no_room(self._opened.dest, needed)
            if not self._options.dry_run:
                raise error
            self._ledger.tell(Message("warning", error.message))

    def _leave(self) -> None:
        level = self._levels.pop()
        parent = self._levels[-1] if self._levels else None
        if level.doomed and level.dest and parent:
            if level.stays or level.skipped:
                parent.stays = True
                self._ledger.tell(Message("notice", "cannot delete non-empty directory", level.path))
                if level.changed and self._locked(level):
                    self._plan.finishes.put((level.path, level.dest.entry._replace(uid=LEAVE, gid=LEAVE)))
            elif not level.in_the_way:
                self._will_delete(parent, [])
                self._plan.emptied.put((parent.path, level.dest.entry._replace(name=split(level.path)[1])))
                self._plan.deletions += 1
        elif level.want and (level.changed or level.differs):
            self._plan.finishes.put((level.path, level.want))
