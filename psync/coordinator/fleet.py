"""Opens and closes connections and lanes until there are as many as asked for, or as the server allows."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from psync.coordinator.crew import Crew, Gauge, OwnCrew
from psync.engines.native.channel import NoAgent
from psync.engines.opening import Opened
from psync.errors import LinkLost, PsyncError
from psync.link.streams import ChannelRefused
from psync.options import Options
from psync.tune.facts import Shape, count

_LOGINS_AT_ONCE = 8  # sshd starts to drop them at ten, by default
_MOST_REFUSALS = 3


@dataclass(eq=False)
class Berth:
    """A connection."""

    number: int
    crew: Crew
    ready: bool = False
    lanes: list["Slot"] = field(default_factory=list)


@dataclass(eq=False)
class Slot:
    """A lane."""

    number: int
    berth: Berth
    ready: bool = False
    retiring: bool = False
    tasks: int = 0  # unfinished, though they may have crossed


class Fleet:
    def __init__(self, opened: Opened, options: Options, on_ready: Callable[[], None]) -> None:
        self.own = OwnCrew(opened.route)
        self.own.adopt(opened.trunk, opened.lane)
        self.crews: list[Crew] = [self.own]
        self.berths = [Berth(0, self.own, ready=True)]
        self.berths[0].lanes.append(Slot(0, self.berths[0], ready=True))
        self.wanted = Shape()
        self.logins = 0
        self.congestion: str | None = None
        # What the server turned out to allow, and its words for it.
        self.most_connections: int | None = None
        self.most_channels: int | None = None
        self.refusal: str | None = None
        hosts = opened.route.hosts
        if not hosts or not all(host.can_log_in_again and not host.shares_connection for host in hosts):
            self.most_connections = 1
        # A password may not do twice, and eight refusals at once would get this address banned.
        self._wary = any(host.used_password for host in hosts)
        self._route = opened.route
        self._timeout = options.timeout
        self._cap = options.max_connections
        self._on_ready = on_ready
        self._numbers = itertools.count(1)
        self._logins_at_once = _LOGINS_AT_ONCE
        self._refusals = self._losses = 0
        self._gauges: dict[Crew, Gauge] = {}
        self._background: set[asyncio.Task[None]] = set()

    @property
    def slots(self) -> list[Slot]:
        """The lanes that take work."""
        return [slot for berth in self.berths for slot in berth.lanes if slot.ready and not slot.retiring]

    @property
    def is_settled(self) -> bool:
        return all(berth.ready and all(slot.ready for slot in berth.lanes) for berth in self.berths)

    @property
    def shape(self) -> Shape:
        """What takes work."""
        berths = {slot.berth for slot in self.slots}
        return Shape(len(berths), len(self.slots), len({berth.crew for berth in berths} - {self.own}))

    def resize(self, shape: Shape) -> None:
        """New connections are shared out between this process and the workers."""
        if shape != self.wanted:
            self.wanted = shape
            self._reconcile()

    def _reconcile(self) -> None:
        connections, lanes, workers = self.wanted.connections, self.wanted.lanes, self.wanted.workers
        if self.most_channels:
            connections = max(connections, -(-lanes // self.most_channels))
        connections = max(min(connections, lanes, self.most_connections or lanes, self._cap or lanes), 1)
        at_once = 1 if self._wary else self._logins_at_once
        while len(self.berths) < connections and sum(not berth.ready for berth in self.berths) < at_once:
            self.berths.append(Berth(next(self._numbers), self._least_busy_crew(workers)))
            self._start(self._connect(self.berths[-1]))
        for place, berth in enumerate(list(self.berths)):
            share = (lanes + connections - 1 - place) // connections if place < connections else 0
            share = min(share, self.most_channels or share)
            for at, slot in enumerate(list(berth.lanes)):
                slot.retiring = at >= share and slot.number != 0
                self.rest(slot)
            while berth.ready and len(berth.lanes) < share:
                berth.lanes.append(Slot(next(self._numbers), berth))
                self._start(self._open(berth.lanes[-1]))
            if berth.ready and not berth.lanes:
                self._drop(berth)

    def _least_busy_crew(self, workers: int) -> Crew:
        if len(self.crews) <= workers:
            from psync.coordinator.worker import WorkerCrew

            self.crews.append(WorkerCrew(self._route))
        return min(reversed(self.crews), key=lambda crew: sum(berth.crew is crew for berth in self.berths))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._background.discard)

    async def _connect(self, berth: Berth) -> None:
        try:
            await berth.crew.connect(berth.number, self.congestion)
        except PsyncError as error:
            if berth in self.berths:
                self.berths.remove(berth)
            self.refusal = f"a further login failed: {error}"
            # Too many at once is cured by fewer; a refusal that comes alone is a cap.
            self._refusals += self._logins_at_once == 1
            self._logins_at_once = max(self._logins_at_once // 2, 1)
            if self._refusals >= _MOST_REFUSALS or not isinstance(error, LinkLost):
                self.most_connections = len(self.berths)
            elif not all(other.ready for other in self.berths):
                return
        else:
            berth.ready, self._wary = True, False
            self.logins += len(self._route.hosts)
        self._reconcile()

    async def _open(self, slot: Slot) -> None:
        berth = slot.berth
        try:
            await berth.crew.open_lane(berth.number, slot.number)
        except ChannelRefused:
            allowed = berth.lanes.index(slot) if slot in berth.lanes else 0
            self._remove(slot)
            if allowed:
                self.most_channels = min(allowed, self.most_channels or allowed)
                allows = count(self.most_channels, "channel")
                self.refusal = f"the server allows {allows} on a connection (MaxSessions)"
                self._reconcile()
            else:
                self.lose(slot)
        except PsyncError as error:
            self.lose(slot, error)
        else:
            slot.ready = True
            self._on_ready()

    def rest(self, slot: Slot) -> None:
        """Close a lane if it is retiring and has nothing left to do."""
        if slot.retiring and slot.ready and not slot.tasks and slot in slot.berth.lanes:
            self._remove(slot)
            if not slot.berth.lanes:
                self._drop(slot.berth)

    def lose(self, slot: Slot, error: Exception | None = None) -> None:
        """A lane has died. It is replaced, but not for ever: a server that kills lanes gets fewer."""
        self._remove(slot)
        self._losses += 1
        if not any(other.ready for other in slot.berth.lanes):
            self._drop(slot.berth)
        if isinstance(error, NoAgent):  # as under a limit on an account's logins or processes
            self.refusal = f"the server ended a further session: {error}"
            if slot.berth in self.berths:
                self.most_channels = max(len(slot.berth.lanes), 1)
            else:
                self.most_connections = len(self.berths)
        elif self._losses > 4 * len(self.slots):
            self.most_connections, self.most_channels = len(self.berths), max(len(self.berths[0].lanes), 1)
            self.refusal = "further lanes kept dying"
        self._reconcile()

    def _remove(self, slot: Slot) -> None:
        if slot in slot.berth.lanes:
            slot.berth.lanes.remove(slot)
            self._start(_quietly(slot.berth.crew.close_lane, slot.number))

    def _drop(self, berth: Berth) -> None:
        if berth.number and berth in self.berths:
            self.berths.remove(berth)
            self._start(_quietly(berth.crew.close_trunk, berth.number))

    async def set_congestion(self, name: str) -> bool:
        """For every connection, now and later; whether the first took it."""
        self.congestion = name
        for berth in self.berths[1:]:
            self._start(_quietly(berth.crew.set_congestion, berth.number, name))
        return await self.own.set_congestion(0, name)

    async def gauges(self) -> list[Gauge]:
        """One for each crew that there has been. A worker that does not answer is given up."""
        for crew in list(self.crews):
            try:
                async with asyncio.timeout(self._timeout and self._timeout / 2):
                    self._gauges[crew] = await crew.gauge()
            except (LinkLost, TimeoutError):
                crew.close()
                if crew in self.crews:
                    self.crews.remove(crew)
        return list(self._gauges.values())

    def close(self) -> list[Gauge]:
        """Returns the last gauges."""
        self._gauges[self.own] = self.own.gauge_now()
        for task in self._background:
            task.cancel()
        for crew in self.crews:
            crew.close()
        return list(self._gauges.values())


async def _quietly(call: Callable[..., Awaitable[object]], *arguments: object) -> None:
    with contextlib.suppress(LinkLost):
        await call(*arguments)
