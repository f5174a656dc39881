"""The lane that moves each batch with a real rsync process."""

import errno
import os
from dataclasses import dataclass, field
from typing import Any

from psync.agent import temps
from psync.agent.entries import Entry, join, split
from psync.agent.messages import Batch, Coding, Fault, Large, Notes, Stamp
from psync.engines.ends import Moved, Sent, Spans
from psync.engines.rsync.changes import TOO_LONG, Faults, backup_flags, chown_flags, directory, is_too_long
from psync.engines.rsync.complaints import is_full, read_complaints, unescape
from psync.engines.rsync.naming import fit_command_line
from psync.engines.rsync.server import Server, check_status
from psync.engines.rsync.session import quote_path, words
from psync.engines.rsync.worker import Command, Ended, local_rsync, run_rsync
from psync.errors import Exit, PsyncError
from psync.options import Options

_MARK = b"psync:"
_WORTH_KEEPING = 1 << 20  # of a smaller file, no part is kept
_RESUMABLE = 32 << 20  # under rrsync, a file from this size on is worth a process of its own
_GONE = Fault(0, errno.ENOENT, "it is no longer a regular file")
_REFUSED = Fault(0, errno.EPERM, "the server's rsync passed over it")


@dataclass(frozen=True)
class Job:
    """What every lane of a run has to know."""

    options: Options
    name: str  # in temporary names
    pulls: bool
    bases: tuple[bytes, ...]  # of the source, by origin
    root: bytes  # of the destination
    lone: bytes | None  # the source's name for the only file, where its copy takes another


@dataclass
class _Faults:
    reading: Faults = field(default_factory=dict)
    writing: Faults = field(default_factory=dict)


def _keeping(options: Options) -> list[str]:
    flags = {
        "--perms": options.perms,
        "--executability": options.executability,
        "--times": options.times,
        "--owner": options.owner,
        "--group": options.group,
        "--numeric-ids": options.numeric_ids,
        "--sparse": options.sparse,
        "--inplace": options.inplace,
        "--backup": options.backup,
        "--whole-file": options.whole_file,
        "--copy-links": options.copy_links or options.copy_unsafe_links,  # the plan names only what is to be a file
        f"--chmod={options.chmod}": options.chmod,
        f"--bwlimit={max((options.bwlimit or 0) // 1024, 1)}": options.bwlimit,
    }
    return [flag for flag, given in flags.items() if given]


@dataclass(frozen=True)
class RsyncLane:
    job: Job
    source: Any
    dest: Any

    @property
    def _server(self) -> Server:
        server: Server = (self.source if self.job.pulls else self.dest).server
        return server

    async def send(self, batch: Batch, coding: Coding, moved: Moved) -> Sent:
        entries = [entry._replace(name=join(path, entry.name)) for _, path, entry in batch.items()]
        traffic = self._server.traffic
        before, faults = traffic.sent + traffic.received, _Faults()
        processes: dict[tuple[int, bytes | None], list[Entry]] = {}
        resumes = not self.job.options.inplace and any(entry.size >= _WORTH_KEEPING for entry in entries)
        for entry in entries:
            if is_too_long(entry.name):
                faults.writing[entry.name] = TOO_LONG
            else:
                partial_dir = self._partial_dir(entry, len(entries)) if resumes else None
                processes.setdefault((entry.extra.origin, partial_dir), []).append(entry)
        matched = 0
        for (origin, partial_dir), group in processes.items():
            matched += await self._copy(self.job.bases[origin], group, partial_dir, coding, faults)
        moved(traffic.sent + traffic.received - before)
        reading, writing = (
            [found[entry.name]._replace(at=at) for at, entry in enumerate(entries) if entry.name in found]
            for found in (faults.reading, faults.writing)
        )
        return Sent(Notes(reading, [], []), writing, matched)

    async def send_spans(self, file: Large, spans: Spans, coding: Coding, only: Stamp | None, moved: Moved) -> Stamp:
        raise PsyncError(Exit.UNSUPPORTED, "rsync moves only whole files")

    @property
    def _is_confined(self) -> bool:
        return self._server.traits.confined and not self.job.pulls

    def _partial_dir(self, entry: Entry, among: int) -> bytes | None:
        """rsync keeps one of this name in each directory, so no two files share a place in it.

        rrsync makes it a single directory, where two files of one name would meet; so there each file has its own.
        """
        if not self._is_confined:
            return temps.batch_pattern(self.job.name, "0" * 8) % 0
        if among > 1 and entry.size < _RESUMABLE:
            return None
        return join(split(entry.name)[0], temps.partial_name(self.job.name, entry.name, "0" * 8))

    async def _copy(
        self, base: bytes, entries: list[Entry], partial_dir: bytes | None, coding: Coding, faults: _Faults
    ) -> int:
        """Returns the bytes that did not have to cross."""
        job, server, options = self.job, self._server, self.job.options
        # The plan has decided: whatever is named is sent, and no directory is touched.
        flags = ["--ignore-times", "--no-implied-dirs", "--no-dirs", *_keeping(options)]
        flags += [f"--out-format={_MARK.decode()}%b:%n", "--stats", "--no-human-readable"]
        flags += ["--no-relative" if job.lone else "--relative"]
        flags += [f"--timeout={server.timeout}"] if server.timeout else []
        flags += ["--compress", f"--compress-level={min(max(coding.level, 1), 6)}"] if coding.compressor else []
        receiving = [*backup_flags(options), *chown_flags(options)]
        if partial_dir:
            kept = self.dest.changes.seen_from_anywhere(partial_dir) if self._is_confined else partial_dir
            receiving.append(b"--partial-dir=" + kept)
        start, goal = os.path.join(base, b""), os.path.join(job.root, entries[0].name if job.lone else b"")
        arguments = [os.fsencode(flag) for flag in flags]
        paths = {job.lone or entry.name: entry.name for entry in entries}
        names = [b"./" + path for path in paths]  # so that none is read as a comment, an option or a host
        listing, listed = [b"--files-from=-", b"--from0"], b"\0".join([*names, b""])
        if job.pulls:
            arguments += [*receiving, *[b"--fsync"] * (options.fsync and local_rsync().flushes)]
            command = Command([*arguments, *listing, b"far:.", goal], listed)
        elif fit_command_line(base, paths):
            command = Command([*arguments, *names, b"far:."], directory=base)
        else:
            command = Command([*arguments, *listing, start, b"far:."], listed)
        far = ([], quote_path(start)) if job.pulls else (words(receiving), quote_path(goal))
        ended = await server.run(lambda: run_rsync(server, job.pulls, command, *far))
        matched = self._judge(ended, paths, faults)
        if partial_dir and self._is_confined and not ended.status:
            await self.dest.changes.remove([directory(partial_dir)], back_up=False)
        return matched

    def _judge(self, ended: Ended, paths: dict[bytes, bytes], faults: _Faults) -> int:
        """A file counts as copied if rsync says that it sent it, and has no complaint that may be about it."""
        lines = ended.stdout.split(b"\n")
        sent = {unescape(line.split(b":", 2)[2]) for line in lines if line.startswith(_MARK)}
        skipped = [line for line in lines if line.startswith(b"skipping ")]
        complaints = read_complaints(map(unescape, ended.stderr.split(b"\n") if ended.status else ()))
        check_status(ended.status, complaints, self._server.label)
        names = paths | {path: path for path in paths.values()}
        failed: dict[bytes, tuple[bool, Fault]] = {}
        vague: Fault | None = None
        for complaint in sorted(complaints, key=lambda complaint: not is_full(complaint)):
            blamed = complaint.among(names)
            if complaint.reading and len(blamed) > 1:
                blamed = [path for path in blamed if path not in sent] or blamed
            if is_full(complaint):  # it has stopped, so nothing can be said of the others
                blamed = [*blamed, *names]
            for path in blamed:
                failed.setdefault(names[path], (complaint.reading, complaint.fault(0)))
            if not blamed:
                vague = vague or Fault(0, errno.EIO, complaint.whole)
        if ended.status and not (failed or vague):
            vague = Fault(0, errno.EIO, f"rsync stopped with exit code {ended.status}")
        for path, name in paths.items():
            if name not in failed and (vague or path not in sent):
                changed = any(unescape(line).rstrip(b'"').endswith(path) for line in skipped)
                failed[name] = (True, _GONE) if changed else (False, vague or _REFUSED)
        for name, (reading, fault) in failed.items():
            (faults.reading if reading else faults.writing)[name] = fault
        figures = [line.split()[2] for line in lines if line.startswith(b"Matched data: ")]
        return int(figures[-1]) if figures and not failed else 0
