"""--direct: lanes over TLS sockets between the agents."""

from collections.abc import Callable
from contextlib import ExitStack

from psync.engines.opening import Opened
from psync.events import Message
from psync.options import Options


async def go_direct(opened: Opened, options: Options, tell: Callable[[Message], None], stack: ExitStack) -> Opened:
    return opened
