"""Small facts from earlier runs: mount points, engines, tuning. The least recently written are dropped."""

import contextlib
import json
import sqlite3
import time
from typing import Any

from psync.state.folder import open_database, state_folder

VERSION = 1
_SCHEMA = "CREATE TABLE IF NOT EXISTS facts (topic TEXT, key TEXT, value TEXT, written REAL, PRIMARY KEY (topic, key))"
_MOST = 5000  # in each topic


def _open() -> contextlib.closing[sqlite3.Connection]:
    folder = state_folder()
    return contextlib.closing(open_database(folder and folder / "memory.sqlite", VERSION, _SCHEMA))


def recall(topic: str, key: str) -> Any:
    """What was remembered, or None. The file may have been altered, so check its shape."""
    with contextlib.suppress(sqlite3.Error, ValueError, TypeError), _open() as database:
        row = database.execute("SELECT value FROM facts WHERE topic = ? AND key = ?", (topic, key)).fetchone()
        return row and json.loads(row[0])
    return None


def remember(topic: str, key: str, value: object) -> None:
    with contextlib.suppress(sqlite3.Error), _open() as database, database:
        database.execute("REPLACE INTO facts VALUES (?, ?, ?, ?)", (topic, key, json.dumps(value), time.time()))
        oldest = "SELECT rowid FROM facts WHERE topic = ? ORDER BY written DESC LIMIT -1 OFFSET ?"
        database.execute(f"DELETE FROM facts WHERE rowid IN ({oldest})", (topic, _MOST))
