"""Changes to a server's tree that move no content. Each is a file list, made up from the plan, for a receiver.

Entries are named by their paths. Nothing is read from the source, so exactly what was planned is done.
"""

import errno
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from psync.agent import accounts, temps
from psync.agent.entries import LEAVE, UMASKED, Entry, join
from psync.agent.messages import Fault
from psync.engines.rsync import file_list, wire
from psync.engines.rsync.complaints import Complaint, is_full
from psync.engines.rsync.file_list import IMPLIED, SHUT, sort_key
from psync.engines.rsync.server import Server, check_status
from psync.engines.rsync.session import quote_path
from psync.errors import Exit
from psync.options import Options

Faults = dict[bytes, Fault]  # by path
_CHANGED = Fault(0, errno.ESTALE, "it changed at the destination during the run; run again")
_LONGEST = 4000  # bytes in a path; rsync gives up on a whole list for one that passes PATH_MAX
TOO_LONG = Fault(0, errno.ENAMETOOLONG, "its path is too long for rsync")


def is_too_long(path: bytes) -> bool:
    return len(path) > _LONGEST


def directory(path: bytes) -> Entry:
    return Entry(path, stat.S_IFDIR | 0o700, LEAVE, LEAVE, 0, 0)


def backup_flags(options: Options) -> list[bytes]:
    if not options.backup:
        return []
    folder = [b"--backup-dir=" + options.backup_dir] if options.backup_dir else []
    return [b"-b", *folder, b"--suffix=" + options.suffix]


def chown_flags(options: Options) -> list[bytes]:
    maps = {"--usermap": options.chown_user, "--groupmap": options.chown_group}
    return [os.fsencode(f"{flag}=*:{name}") for flag, name in maps.items() if name]


@dataclass(frozen=True)
class Outcome:
    faults: Faults
    reports: dict[bytes, int]  # by path, the flags of wire.reports
    complaints: list[Complaint]


class Changes:
    def __init__(self, server: Server, root: bytes) -> None:
        self.root = root
        self._server = server
        self._options = server.options

    def seen_from_anywhere(self, path: bytes) -> bytes:
        """A directory for a flag. rrsync reads a relative one from its own top, and rsync from the destination."""
        return (
            os.path.normpath(os.path.join(b"/", self.root.lstrip(b"/"), path)) if self._server.traits.confined else path
        )

    async def apply(
        self, entries: Sequence[Entry], letters: str, flags: Iterable[str | bytes] = (), parents: int = IMPLIED
    ) -> Outcome:
        """Offer entries to a receiver, and send no content. IMPLIED parents are left as they are."""
        faults = {entry.name: TOO_LONG for entry in entries if is_too_long(entry.name)}
        paths = {entry.name for entry in entries} - faults.keys()
        if not paths:
            return Outcome(faults, {}, [])
        files = file_list.with_parents([entry for entry in entries if entry.name in paths], parents)
        names = not self._options.numeric_ids
        if names and ("o" in letters or "g" in letters):
            files.users = accounts.user_names({entry.uid for entry in entries} - {LEAVE})
            files.groups = accounts.group_names({entry.gid for entry in entries} - {LEAVE})
        said = file_list.encode(files, "o" in letters, "g" in letters, names) + wire.DONE * 4
        options = [f"-lDdRW{letters}{wire.CAPABILITIES}", "--no-implied-dirs", *["--numeric-ids"] * (not names), *flags]
        reply = await self._server.exchange(False, options, [quote_path(os.path.join(self.root, b""))], said)
        finished = reply.status in (0, Exit.PARTIAL)
        if reply.status not in (Exit.FILE_IO, Exit.SELECTION):  # those are for a top that cannot be made or entered
            check_status(reply.status, reply.complaints, self._server.label)
        places = wire.reports(reply.data, "n" not in letters) if finished else ()
        reports = {files.entries[at].name: report for at, report in places if at < len(files.entries)}
        for complaint in reply.complaints:
            if blamed := complaint.among(paths) if finished or is_full(complaint) else []:
                faults |= {path: complaint.fault(0) for path in blamed if path not in faults}
            elif reply.status and not complaint.whole.startswith("rsync: *** Skipping"):
                faults = dict.fromkeys(paths, Fault(0, complaint.code, complaint.whole)) | faults
        if reply.status and not faults:
            faults = dict.fromkeys(paths, Fault(0, errno.EIO, f"rsync stopped with exit code {reply.status}"))
        wanting = [path for path, report in reports.items() if report & wire.TRANSFER and path in paths]
        return Outcome(dict.fromkeys(wanting, _CHANGED) | faults, reports, reply.complaints)

    async def set(self, entries: Iterable[Entry], flags: Sequence[str | bytes]) -> Faults:
        """Make entries as they are given, with one process for each set of fields that is to be kept."""
        options, faults, groups = self._options, Faults(), dict[str, list[Entry]]()
        for entry in entries:
            omitted = {stat.S_IFDIR: options.omit_dir_times, stat.S_IFLNK: options.omit_link_times}
            timed = options.times and not omitted.get(stat.S_IFMT(entry.mode))
            letters = "t" * timed + "p" * (not entry.mode & UMASKED) + "o" * (entry.uid != LEAVE)
            plain = entry._replace(extra=entry.extra._replace(inode=None))
            groups.setdefault(letters + "g" * (entry.gid != LEAVE), []).append(plain)
        for letters, group in groups.items():
            exact: list[str | bytes] = ["--modify-window=-1", *chown_flags(options)]  # -1: heed nanoseconds
            faults |= (await self.apply(group, letters, [*flags, *exact])).faults
        return faults

    async def remove(self, entries: Iterable[Entry], back_up: bool = True) -> Faults:
        """Each entry is sent as a missing argument. Without --force, that never takes a directory's contents."""
        rounds: dict[int, list[Entry]] = {}
        for entry in entries:
            depth = entry.name.count(b"/") if stat.S_ISDIR(entry.mode) else _LONGEST
            rounds.setdefault(depth, []).append(Entry(entry.name, 0, 0, 0, 0, 0))
        flags = [b"--delete-missing-args", b"--existing", *(backup_flags(self._options) if back_up else [])]
        faults = Faults()
        for depth in sorted(rounds, reverse=True):
            # The parents are real entries here, so that none is followed if it has become a symlink.
            faults |= (await self.apply(rounds[depth], "", flags, parents=SHUT)).faults
        return faults

    async def link(self, pairs: Sequence[tuple[Entry, bytes]]) -> Faults:
        """Make each entry a hard link to a path. A receiver links later names to the first in its own order."""
        onward: list[tuple[Entry, bytes]] = []
        backward: list[tuple[Entry, bytes]] = []
        for entry, leader in pairs:
            (onward if sort_key(entry) > sort_key(entry._replace(name=leader)) else backward).append((entry, leader))
        faults = await self._link(onward, backup_flags(self._options))
        return faults | (await self._link_backwards(backward) if backward else {})

    async def _link(self, pairs: Sequence[tuple[Entry, bytes]], flags: Sequence[bytes]) -> Faults:
        marked = [(entry._replace(extra=entry.extra._replace(inode=leader)), leader) for entry, leader in pairs]
        entries = [named for entry, leader in marked for named in (entry._replace(name=leader), entry)]
        faults = (await self.apply(entries, "H", ["--size-only", *flags])).faults
        failed = {entry.name: faults.get(entry.name) or faults.get(leader) for entry, leader in pairs}
        return {path: fault for path, fault in failed.items() if fault}

    async def _link_backwards(self, pairs: Sequence[tuple[Entry, bytes]]) -> Faults:
        """By way of a directory that sorts last, from which --link-dest brings each file to a name that sorts first."""
        token, leaders = temps.new_token(), {leader: entry for entry, leader in pairs}
        last = max(leader.partition(b"/")[0] + b"/" for leader in leaders)[:-1][:200] + f"~psync-{token}".encode()
        firsts = {leader: temps.batch_pattern(token, token) % at for at, leader in enumerate(leaders)}
        staged = [(entry._replace(name=join(last, firsts[leader])), leader) for leader, entry in leaders.items()]
        await self._link(staged, [])
        flags = [b"--link-dest=" + self.seen_from_anywhere(last), *backup_flags(self._options)]
        faults = await self._link([(entry, firsts[leader]) for entry, leader in pairs], flags)
        files = [entry._replace(name=firsts[leader]) for leader, entry in leaders.items()]
        await self.remove([*files, *(entry for entry, _ in staged), directory(last)], back_up=False)
        return faults
