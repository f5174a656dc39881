"""Which engine serves a host."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from psync.agent.messages import Hello, Setup
from psync.engines.ends import Lane
from psync.engines.native.launch import AgentSite
from psync.engines.relay import Relay
from psync.engines.route import Site
from psync.events import Message
from psync.link.host import Host
from psync.link.streams import Connection
from psync.options import Options


@dataclass(frozen=True)
class Reached:
    """An end that has answered."""

    site: Site
    connection: Connection | None
    setup: Setup
    end: Any  # a Source, a Dest or both, as `setup` says
    hello: Hello


class Chooser:
    def __init__(self, options: Options, tell: Callable[[Message], None]) -> None:
        self._options = options
        self._tell = tell

    async def reach(self, host: Host | None, connection: Connection | None, setup: Setup, stack: ExitStack) -> Reached:
        site = AgentSite(host, self._options.remote_python, self._options.sudo)
        end = await site.open_end(connection, setup)
        stack.callback(end.close)
        if host and host.note:
            self._tell(Message("info", host.note))
        return Reached(site, connection, setup, end, await end.hello())

    async def join(self, source: Reached, dest: Reached, stack: ExitStack) -> tuple[str, Callable[[Any, Any], Lane]]:
        """The engine's name, and what makes a lane of two ends. That must be picklable."""
        return "native", Relay
