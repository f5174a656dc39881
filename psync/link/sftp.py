"""asyncssh's SFTP client, run over any Stream."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from psync.errors import Exit, LinkLost, PsyncError
from psync.link.process import last_words
from psync.link.streams import Receiver, Stream
from psync.link.transport import SFTP_LOGGER, asyncssh, start_sftp_client


class _Session:
    """A Receiver that also plays the connection, channel, reader and writer that the SFTP client expects."""

    logger = SFTP_LOGGER
    stream: Stream

    def __init__(self) -> None:
        self.channel = self
        self.status: int | None = None
        self.stderr = b""
        self.closed = asyncio.Event()
        self._input = asyncio.StreamReader()
        self.readexactly = self._input.readexactly

    def data_received(self, data: bytes) -> None:
        self._input.feed_data(data)

    def stream_closed(self, status: int | None, stderr: bytes) -> None:
        self.status, self.stderr = status, stderr
        self._input.feed_eof()
        self.closed.set()

    def create_task(self, reading: Coroutine[Any, Any, None], _logger: object) -> None:
        self._reading = asyncio.create_task(reading)

    def get_extra_info(self, _name: str, default: object = None) -> object:
        return default

    def write(self, data: bytes) -> None:
        self.stream.write(data)

    def close(self) -> None:
        self.stream.close()

    write_eof = close

    def is_closing(self) -> bool:
        return self.closed.is_set()

    async def wait_closed(self) -> None:
        await self.closed.wait()


async def start_sftp(start: Callable[[Receiver], Awaitable[Stream]], label: str) -> asyncssh.SFTPClient:
    session = _Session()
    session.stream = await start(session)
    try:
        return await start_sftp_client(session)
    except asyncssh.SFTPError as error:
        session.close()
        if session.is_closing() and session.status is None:
            raise LinkLost(Exit.SSH, f"the connection to {label} was lost") from None
        reason = last_words(session.stderr) if session.stderr else error.reason
        raise PsyncError(Exit.UNSUPPORTED, f"{label} does not serve SFTP: {reason}") from None
    except BaseException:
        session.close()
        raise
