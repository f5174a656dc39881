"""What an SFTP source and destination have in common."""

import asyncio

from psync.agent import coding, system
from psync.agent.messages import DestInfo, Hello, Machine, Setup, SourceInfo
from psync.engines.ends import Abilities
from psync.engines.sftp.accounts import Accounts
from psync.engines.sftp.hashing import Hashing
from psync.engines.sftp.places import Picks
from psync.engines.sftp.remote import Remote
from psync.engines.sftp.scanner import SECOND, Scanner
from psync.engines.sftp.walk import SftpWalk
from psync.errors import Exit, LinkLost


class SftpEnd:
    """One SFTP session. Only the end whose Setup `walks` has a walk, and a greeting that describes it."""

    abilities = Abilities(time_unit=SECOND, fenced=False, computes=False)
    _walk: SftpWalk

    def __init__(self, remote: Remote, setup: Setup) -> None:
        self._remote = remote
        self._setup = setup
        self._hashing = Hashing(remote)
        # Hashes are worked out here. No compressor is offered: the link carries the plain bytes anyway.
        self._hello = Hello(Machine(system.cores(), 0, [], coding.available()[0], [], ""), None, None)

    @property
    def sent(self) -> int:
        return self._remote.session.sent

    @property
    def received(self) -> int:
        return self._remote.session.received

    async def hello(self) -> Hello:
        return self._hello

    async def lost(self) -> Exception:
        return await asyncio.shield(self._remote.session.failure)

    def close(self) -> None:
        self._remote.session.fail(LinkLost(Exit.SSH, "the lane was closed"))

    def _found(self, picks: list[Picks], accounts: Accounts, source: SourceInfo | None, dest: DestInfo | None) -> None:
        self._hello = self._hello._replace(source=source, dest=dest)
        self._walk = SftpWalk(Scanner(self._remote, self._setup, picks, accounts, self._hashing), self._hashed)

    async def _hashed(self) -> int:
        await self._remote.real_path(b".")  # like an agent's, this answer takes a round trip, which callers may time
        return self._hashing.count
