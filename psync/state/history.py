"""Past and present runs. A run writes its row twice; between, it holds a locked file that has its progress.

This is the user's data, so a damaged database is set aside and one from a later release is left as it is.
"""

import contextlib
import fcntl
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

from psync.errors import Exit, PsyncError
from psync.events import Event, Message, Progress, Summary
from psync.options import Location
from psync.state.folder import state_folder

VERSION = 1
MOST_RUNS = 1000  # of each job, and of all ad hoc runs together
MOST_FAILURES = 100  # named for one run
SUCCESSES = (Exit.OK, Exit.VANISHED)
_LONGEST_TEXT = 4096
_PATIENCE = 1.0  # seconds that a locked database is waited for
_FORGOTTEN = 30 * 86400  # seconds that the progress of a killed run stays
_COLUMNS = "token, job, sources, dest, started, ended, exit_code, error, engine, files, size, sent, errors, snapshot"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, token TEXT UNIQUE, job TEXT, sources TEXT, dest TEXT, started REAL,
    ended REAL, exit_code INTEGER, error TEXT, engine TEXT, files INTEGER, size INTEGER, sent INTEGER, errors INTEGER,
    snapshot TEXT, failures TEXT
);
CREATE INDEX IF NOT EXISTS runs_by_job ON runs (job, id);
PRAGMA user_version = {VERSION}
"""


def result_of(exit_code: int) -> str:
    names: dict[int, str] = {Exit.PARTIAL: "partial", Exit.STOPPED: "stopped"}
    return "ok" if exit_code in SUCCESSES else names.get(exit_code, "failed")


@dataclass
class Run:
    token: str
    job: str | None
    sources: list[str]
    dest: str
    started: float
    ended: float | None = None
    exit_code: int | None = None
    error: str | None = None
    engine: str | None = None
    files: int = 0  # transferred
    size: int = 0  # of the source
    sent: int = 0  # the size of the files transferred
    errors: int = 0
    snapshot: str | None = None
    failures: list[tuple[str, str]] = field(default_factory=list)  # path and cause
    id: int = 0
    live: bool = False
    progress: Progress | None = None  # of a run that has not ended
    heard: float = 0.0  # when it last reported

    @property
    def result(self) -> str:
        if self.exit_code is None:
            return "running" if self.live else "killed"
        return result_of(self.exit_code)

    @property
    def seconds(self) -> float:
        return max((self.ended or (time.time() if self.live else self.heard)) - self.started, 0.0)

    @property
    def rate(self) -> float:
        return (self.progress.bytes_done if self.progress else self.sent) / self.seconds if self.seconds else 0.0


def spelled(location: Location) -> str:
    """As on a command line, with a local path made absolute."""
    path, host = os.fsdecode(location.path), location.host
    if host is None:
        with contextlib.suppress(OSError):  # the working directory may be gone
            return os.path.join(os.getcwd(), path)
        return path
    return f"{location.user + '@' if location.user else ''}{f'[{host}]' if ':' in host else host}:{path}"


class Recorder:
    """Writes down one run. Nothing here raises, and the first write is made beside the run's start."""

    def __init__(self, sources: Sequence[Location], dest: Location, job: str | None = None) -> None:
        self.run = Run(os.urandom(8).hex(), job, [spelled(end) for end in sources[:100]], spelled(dest), time.time())
        self.problem: str | None = None  # why the last write failed
        self._folder = state_folder()
        self._beacon: int | None = None
        self._beginning = threading.Thread(target=self._begin, name="psync-history")
        self._beginning.start()

    def _begin(self) -> None:
        with contextlib.suppress(OSError):
            if self._folder:
                self._beacon = os.open(self._folder / f"{self.run.token}.progress", os.O_RDWR | os.O_CREAT, 0o600)
                fcntl.flock(self._beacon, fcntl.LOCK_EX)
        self._save()

    def on_event(self, event: Event) -> None:
        if isinstance(event, Progress) and self._beacon is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._beacon, json.dumps(astuple(event)).ljust(200).encode(), 0)
        elif isinstance(event, Message) and event.level == "error" and len(self.run.failures) < MOST_FAILURES:
            failure = os.fsdecode(event.path or b"")[:_LONGEST_TEXT], event.text[:_LONGEST_TEXT]
            if failure not in self.run.failures:  # each pass over the trees finds it again
                self.run.failures.append(failure)

    def finish(self, summary: Summary, snapshot: str | None = None) -> None:
        """A second call corrects the first."""
        self._beginning.join()
        run = self.run
        run.ended, run.exit_code, run.snapshot = run.ended or time.time(), int(summary.exit_code), snapshot
        run.error, run.errors = summary.error, summary.errors
        run.engine = summary.engine if summary.found.total else None
        run.files, run.size, run.sent = summary.files_transferred, summary.total_bytes, summary.transferred_bytes
        run.failures = run.failures if summary.errors else []
        self._save()
        if self._folder and self._beacon is not None:
            beacon, self._beacon = self._beacon, None
            with contextlib.suppress(OSError):
                os.close(beacon)
                for path in self._folder.glob("*.progress"):
                    if path.stem == run.token or time.time() - path.stat().st_mtime > _FORGOTTEN:
                        path.unlink()

    def _save(self) -> None:
        self.problem = "there is no state folder to write to"
        for _ in range(2 if self._folder else 0):
            assert self._folder
            path = self._folder / "history.sqlite"
            try:
                with _open(path) as database, database:
                    _write(database, self.run)
                self.problem = None
                return
            except (sqlite3.Error, OverflowError) as error:
                self.problem = f"{path}: {error}"
                if type(error) is not sqlite3.DatabaseError:  # the plain class stands for a damaged file
                    return
                with contextlib.suppress(OSError):
                    path.rename(f"{path}.damaged-{self.run.token}")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(path, timeout=_PATIENCE)) as database:
        found = database.execute("PRAGMA user_version").fetchone()[0]
        if found > VERSION:
            raise sqlite3.OperationalError("it was written by a later release; upgrade psync")
        database.execute("PRAGMA synchronous = NORMAL")
        if found < VERSION:
            database.executescript(f"BEGIN IMMEDIATE; {_SCHEMA}; COMMIT")
        yield database


def _write(database: sqlite3.Connection, run: Run) -> None:
    # Text that may hold file names is stored as JSON, which can carry bytes that are not UTF-8.
    names = [*_COLUMNS.split(", "), "failures"]
    as_json = ("sources", "dest", "error", "failures")
    row = [json.dumps(getattr(run, name)) if name in as_json else getattr(run, name) for name in names]
    database.execute(
        f"REPLACE INTO runs (id, {', '.join(names)}) VALUES ((SELECT id FROM runs WHERE token = ?){', ?' * len(row)})",
        (run.token, *row),
    )
    database.execute(
        "DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE job IS :job ORDER BY id DESC LIMIT -1 OFFSET :most) "
        "AND id IS NOT (SELECT max(id) FROM runs WHERE job = :job AND exit_code IN (0, 24))",
        {"job": run.job, "most": MOST_RUNS},
    )


def recent(job: str | None, limit: int, failed: bool = False) -> list[Run]:
    """Newest first: one job's runs, or all. Like the readers below, raises PsyncError if the history is unreadable."""
    wanted = "(:job IS NULL OR job = :job)" + " AND (exit_code IS NULL OR exit_code NOT IN (0, 24))" * failed
    return [run for run in _select(wanted, limit, job=job) if not (failed and run.live)]


def last_success(job: str) -> Run | None:
    return next(iter(_select("job = :job AND exit_code IN (0, 24)", 1, job=job)), None)


def live_runs() -> list[Run]:
    return [run for run in _select("ended IS NULL", -1) if run.live]


def job_names() -> list[str]:
    latest = _select("id IN (SELECT max(id) FROM runs WHERE job IS NOT NULL GROUP BY job)", -1)
    return sorted(run.job for run in latest if run.job)


def _select(wanted: str, limit: int, **values: object) -> list[Run]:
    folder = state_folder()
    if not folder or not (path := folder / "history.sqlite").exists():
        return []
    query = f"SELECT {_COLUMNS}, failures, id FROM runs WHERE {wanted} ORDER BY id DESC LIMIT :limit"
    # A run writes its last row before it lets go of its file, so looking in this order never takes it for dead.
    before = {beacon.stem for beacon in folder.glob("*.progress") if _is_held(beacon)}
    try:
        with _open(path) as database:
            runs = [_decoded(Run(*row)) for row in database.execute(query, {"limit": limit, **values})]
    except (sqlite3.Error, ValueError, TypeError) as error:
        advice = "" if isinstance(error, sqlite3.OperationalError) else "; move it away to start a new one"
        raise PsyncError(Exit.FILE_IO, f"cannot read the history in {path}: {error}{advice}") from None
    for run in runs:
        if run.ended is None:
            beacon = folder / f"{run.token}.progress"
            run.live = run.token in before or _is_held(beacon)
            with contextlib.suppress(OSError, ValueError, TypeError):
                run.heard = beacon.stat().st_mtime
                run.progress = Progress(*json.loads(beacon.read_bytes()))
    return runs


def _decoded(run: Run) -> Run:
    texts = {name: json.loads(getattr(run, name)) for name in ("sources", "dest", "error", "failures")}
    return replace(run, **texts)


def _is_held(beacon: Path) -> bool:
    try:
        with beacon.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
