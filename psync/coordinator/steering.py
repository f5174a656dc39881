"""Sets the number of connections and lanes while a run goes on."""

import asyncio
import contextlib
import time

from psync.coordinator.ledger import Ledger
from psync.coordinator.plan import Plan
from psync.coordinator.pool import MIB, Pool
from psync.coordinator.tasks import PER_ENTRY
from psync.engines.opening import Opened
from psync.options import Options


class Steering:
    def __init__(self, opened: Opened, options: Options, pool: Pool, plan: Plan, ledger: Ledger) -> None:
        self._opened, self._options, self._pool, self._plan, self._ledger = opened, options, pool, plan, ledger
        self._nudged = asyncio.Event()

    def nudge(self) -> None:
        self._nudged.set()

    def explain(self) -> str | None:
        return self._pool.fleet.refusal

    async def run(self) -> None:
        pool, ledger, hosts = self._pool, self._ledger, self._opened.route.hosts
        tcp = pool.fleet.own.gauge_now().tcp
        if tcp:
            pool.rtt = tcp[0].min_rtt
        elif hosts:
            started = time.monotonic()
            await asyncio.gather(
                self._opened.lane.source.source_walk.hashed(), self._opened.lane.dest.dest_walk.hashed()
            )
            pool.rtt = time.monotonic() - started
        await pool.fleet.set_congestion("bbr")
        cores = min(machine.cores for machine in self._opened.machines)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.1):
                    await self._nudged.wait()
            self._nudged.clear()
            await pool.fleet.gauges()
            pool.help_stragglers()
            backlog = max(self._plan.expected, ledger.bytes_total + PER_ENTRY * ledger.files_total)
            if self._options.dry_run or backlog < 8 * MIB:
                continue
            connections = cores if pool.rtt < 0.01 else 8
            lanes = self._options.workers or (
                cores + 1
                if not hosts
                else connections * (1 + (pool.rtt > 0.01 and bool(self._opened.route.sides[-1].site.host)))
            )
            pool.fleet.resize(connections, lanes, cores - 1 if pool.rtt < 0.01 else 0)
