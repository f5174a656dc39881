"""The one queue that all lanes take their work from."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeVar

from psync.agent.messages import Coding
from psync.coordinator.fleet import Fleet, Slot
from psync.coordinator.tasks import Task
from psync.engines.opening import Opened
from psync.errors import Exit, LinkLost, PsyncError
from psync.options import Options

T = TypeVar("T")
KIB, MIB = 1 << 10, 1 << 20
_FIRST_LOAD = 3 * MIB  # a little more than sshd's channel window
_MOST_LOAD = 24 * MIB
_MOST_DAMAGE = 3  # times that one task may arrive damaged


@dataclass(eq=False)
class _Job:
    task: Task[Any]
    result: asyncio.Future[Any]
    started: float = 0.0
    runs: list[Slot] = field(default_factory=list)
    damaged: int = 0


@dataclass
class _Load:
    """What is on its way through a lane, and how fast that has been."""

    weight: int = 0
    rate: float = 0.0  # weight a second; 0 until measured
    since: float = 0.0
    delivered: int = 0


class Pool:
    def __init__(self, opened: Opened, options: Options) -> None:
        self.fleet = Fleet(opened, options, self._dispatch)
        self.coding: Coding = opened.coding
        self.rtt = 0.0
        self.delivered = 0  # weight that has crossed
        self.content = self.wire = 0  # bytes of content that have crossed, and what they took on the wire
        self._is_local = not opened.route.hosts
        self._waiting: deque[_Job] = deque()
        self._running: dict[asyncio.Task[None], _Job] = {}
        self._loads: dict[Slot, _Load] = {}
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self._limit = options.bwlimit
        self._budget, self._budget_at = 0.0, time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def piece(self) -> int:
        """How much to put in one task: about a tenth of a second of one lane."""
        rates = [load.rate for slot in self.fleet.slots if (load := self._loads.get(slot)) and load.rate]
        piece = min(max(int(sum(rates) / len(rates) / 10), 128 * KIB), 4 * MIB) if rates else MIB // 2
        return min(piece >> 16 << 16, max(self._limit // 8, 4 * KIB) if self._limit else piece)

    @property
    def largest_whole(self) -> int:
        """A larger file travels in spans."""
        return min(4 * MIB, max(self._limit // 2, 16 * KIB)) if self._limit else 4 * MIB

    @property
    def capacity(self) -> int:
        return sum(self._most(self._load(slot)) for slot in self.fleet.slots)

    @property
    def is_saturated(self) -> bool:
        """Whether work is waiting for a lane."""
        return bool(self._waiting) or self._turn.locked()

    async def room(self) -> None:
        """Wait, in turn, until a task would start at once."""
        async with self._turn:
            while self._waiting or not self._freest():
                self._freed.clear()
                await self._freed.wait()

    def submit(self, task: Task[T]) -> asyncio.Future[T]:
        """A task whose lane dies goes to another. Cancelling the result withdraws it, unless it has started."""
        job = _Job(task, asyncio.get_running_loop().create_future())
        job.result.add_done_callback(lambda result: result.cancelled() or result.exception())
        self._waiting.append(job)
        self._dispatch()
        return job.result

    def _load(self, slot: Slot) -> _Load:
        return self._loads.get(slot) or self._loads.setdefault(slot, _Load())

    def _most(self, load: _Load) -> int:
        """Enough to last for two round trips, so that it can double in each while the lane has more to give."""
        if not load.rate:
            return _FIRST_LOAD
        floor = _FIRST_LOAD if load.rate > MIB else MIB // 2
        return min(max(int(load.rate * (2 * self.rtt + 0.2)), floor), _MOST_LOAD)

    def _freest(self, besides: list[Slot] | None = None) -> Slot | None:
        best, least = None, 1.0
        for slot in self.fleet.slots:
            load = self._load(slot)
            if (share := load.weight / self._most(load)) < least and not (besides and slot in besides):
                best, least = slot, share
        return best

    def _dispatch(self) -> None:
        while self._waiting:
            job = self._waiting[0]
            if not job.result.done():
                if not ((slot := self._freest()) and self._can_afford(job.task)):
                    return
                self._launch(job, slot)
            self._waiting.popleft()
        self._freed.set()

    def _price(self, task: Task[Any]) -> float:
        return task.size * (self.wire / self.content if self.content else 1)

    def _can_afford(self, task: Task[Any]) -> bool:
        """--bwlimit: a task is paid for before it starts, at an estimate that is put right once it has crossed."""
        if not self._limit:
            return True
        now, price = time.monotonic(), self._price(task)
        self._budget = min(self._budget + (now - self._budget_at) * self._limit, max(self._limit / 2, price))
        self._budget_at = now
        if self._budget < price:
            if self._timer:
                self._timer.cancel()
            wait = (price - self._budget) / self._limit + 0.001
            self._timer = asyncio.get_running_loop().call_later(wait, self._dispatch)
        return self._budget >= price

    def _launch(self, job: _Job, slot: Slot) -> None:
        load, price = self._load(slot), self._price(job.task)
        job.started = time.monotonic()
        if not load.weight:
            load.since, load.delivered = job.started, 0
        job.runs.append(slot)
        load.weight += job.task.weight
        slot.tasks += 1
        self._budget -= price
        running = asyncio.ensure_future(self._run(job, slot, load, price))
        self._running[running] = job
        running.add_done_callback(self._running.pop)

    async def _run(self, job: _Job, slot: Slot, load: _Load, price: float) -> None:
        task, crossed = job.task, False

        def moved(wire: int) -> None:
            nonlocal crossed
            if not crossed:
                crossed, wire = True, task.size if wire < 0 else wire
                self._budget += price - wire
                self.content, self.wire = self.content + task.size, self.wire + wire
                self._deliver(load, task)

        try:
            result = await slot.berth.crew.run(slot.number, task.function, task.arguments, moved)
            if not job.result.done():
                job.result.set_result(result)
        except Exception as error:
            self._fail(job, slot, error)
        finally:
            job.runs.remove(slot)
            slot.tasks -= 1
        moved(0)
        self.fleet.rest(slot)
        self._dispatch()

    def _deliver(self, load: _Load, task: Task[Any]) -> None:
        load.weight -= task.weight
        load.delivered += task.weight
        self.delivered += task.weight
        elapsed = time.monotonic() - load.since
        if elapsed > max(self.rtt, 0.05) and load.delivered > 64 * KIB:
            rate = load.delivered / elapsed
            load.rate = max(rate, (load.rate + rate) / 2)
            load.since, load.delivered = load.since + elapsed, 0
        self._dispatch()

    def _fail(self, job: _Job, slot: Slot, error: Exception) -> None:
        # The first lane also carries the comparison, so its loss ends the pass.
        lane_died = isinstance(error, PsyncError) and slot.number != 0
        if lane_died and slot in slot.berth.lanes:
            self.fleet.lose(slot)
            self._loads.pop(slot, None)
        job.damaged += isinstance(error, LinkLost) and error.code == Exit.PROTOCOL
        if job.result.done():
            return
        if not lane_died or job.damaged > _MOST_DAMAGE:
            job.result.set_exception(error)
        elif len(job.runs) == 1:
            if job.task.on_retry:
                job.task.on_retry()
            self._waiting.appendleft(job)

    def help_stragglers(self) -> None:
        """With nothing left to hand out, idle lanes repeat what a slow one has held for too long."""
        if self.is_saturated or self._is_local or self._limit:
            return
        now = time.monotonic()
        for job in list(self._running.values()):
            idle = [slot for slot in self.fleet.slots if not self._load(slot).weight and self._load(slot).rate]
            if not idle:
                return
            helper = max(idle, key=lambda slot: self._load(slot).rate)
            patience = 3 * self.rtt + 0.1 + 2 * job.task.weight / self._load(helper).rate
            if job.task.repeatable and len(job.runs) == 1 and not job.result.done() and now - job.started > patience:
                self._launch(job, helper)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._waiting.clear()
        for running in list(self._running):
            running.cancel()
