"""Where state is kept, and opening its databases. State is never essential: without it a run is only slower."""

import contextlib
import os
import sqlite3
import stat
import time
from collections.abc import Iterator
from pathlib import Path

_KEPT = 30 * 86400  # seconds that the files of a command that is never run again stay


def state_folder() -> Path | None:
    """The XDG state folder; with a read-only home, a private one among the temporary files."""
    given = os.environ.get("XDG_STATE_HOME", "")
    home = Path(given if os.path.isabs(given) else os.path.expanduser("~/.local/state"), "psync")
    with contextlib.suppress(OSError):
        if home.is_absolute():
            home.mkdir(0o700, parents=True, exist_ok=True)
            if os.access(home, os.W_OK | os.X_OK):
                return home
    spare = Path(os.environ.get("TMPDIR") or "/tmp", f"psync-{os.geteuid()}")
    with contextlib.suppress(OSError):
        spare.mkdir(0o700, exist_ok=True)
        info = spare.lstat()
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid() and not info.st_mode & 0o077:
            return spare
    return None


def stale_files(folder: Path, pattern: str) -> Iterator[Path]:
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT:
                yield path


def open_database(path: Path | None, version: int, schema: str) -> sqlite3.Connection:
    """A damaged file is replaced. One from a later release is left alone, and one in memory stands in."""
    for _ in range(2 if path else 0):
        assert path
        try:
            return _open(str(path), version, schema)
        except sqlite3.OperationalError:
            break
        except sqlite3.DatabaseError:
            remove_database(path)
    return _open(":memory:", version, schema)


def _open(name: str, version: int, schema: str) -> sqlite3.Connection:
    database = sqlite3.connect(name, timeout=2)
    try:
        found = database.execute("PRAGMA user_version").fetchone()[0]
        if found > version:
            raise sqlite3.OperationalError("written by a later release")
        database.execute("PRAGMA synchronous = OFF")
        if found < version:
            database.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")
    except BaseException:
        database.close()
        raise
    return database


def remove_database(path: Path) -> None:
    for name in (path, f"{path}-journal"):
        with contextlib.suppress(OSError):
            os.unlink(name)
