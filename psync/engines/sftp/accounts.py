"""A server's users and groups, as far as its /etc/passwd and /etc/group can be read. SFTP itself has only numbers."""

import os
import re
from dataclasses import dataclass

from psync.engines.sftp.remote import Remote, all_of, or_none

_FILES = b"/etc/passwd", b"/etc/group", b"/proc/self/status"
_STATUS = re.compile(rb"\nUid:\t\d+\t(\d{1,10})\t.*\nGid:\t\d+\t(\d{1,10})\t.*\n.*\nGroups:\t((?:\d{1,10} )*)")
_MOST = 4 << 20  # bytes in each


@dataclass(frozen=True)
class Accounts:
    users: dict[str, int]
    groups: dict[str, int]
    is_root: bool  # the login
    own_groups: set[int]


async def read_accounts(remote: Remote, login: str) -> Accounts:
    texts = await all_of(or_none(remote.read_file(path, _MOST)) for path in _FILES)
    users, groups = (_records(text or b"") for text in texts[:2])
    uids, gids = ({name: number for name, number, _ in records} for records in (users, groups))
    if status := _STATUS.search(texts[2] or b""):  # the server's own process, on Linux outside a chroot
        return Accounts(uids, gids, int(status[1]) == 0, {int(status[2]), *map(int, status[3].split())})
    own = {number for _, number, members in groups if login in members.split(",")}
    own |= {int(gid) for name, _, gid in users if name == login and _is_id(gid)}
    return Accounts(uids, gids, uids.get(login, login != "root") == 0, own)


def _records(text: bytes) -> list[tuple[str, int, str]]:
    """The name, the number and the field after it."""
    rows = [line.split(":") for line in os.fsdecode(text).splitlines()]
    return [(row[0], int(row[2]), row[3]) for row in rows if len(row) >= 4 and _is_id(row[2])]


def _is_id(field: str) -> bool:
    return field.isdecimal() and len(field) <= 10 and int(field) < 2**32
