"""Across links of every length and rate: psync's default against fixed numbers of lanes, and against rsync."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from .datasets import MIB, random_file, scratch
from .hosts import Lab, Link
from .measure import check, timed, touch_memory
from .tools import TOOLS

RTTS, RATES, DIRECTIONS = (2, 50, 250), (20, 200, 1000), ("push", "pull")
SECONDS_OF_DATA = 12
LIGHT_MBIT = 200  # cells up to this rate leave the processors mostly idle


def size(mbit):
    return mbit * 125_000 * SECONDS_OF_DATA


def fixed_lanes(link):
    """Counts around the one whose 2 MiB SSH windows just cover the bandwidth-delay product, likeliest first."""
    enough = 1
    while enough * 2 * MIB < link.mbit * 125 * link.rtt:
        enough *= 2
    return [enough, enough * 3 // 2, enough * 2] if enough >= 16 else [enough * 2, enough, enough * 4]


class Cell:
    def __init__(self, link, direction, source, limit):
        self.link, self.direction, self.source, self.limit = link, direction, source, limit
        self.size = size(link.mbit)

    def copy(self, name, extra="", stop=None):
        """One checked copy by a tool with no memory of the host. `stop(seconds, bytes delivered)` may end it."""
        tool = TOOLS[name]
        with scratch() as target:
            with Lab(self.link) as lab:
                touch_memory(self.size // MIB if self.link.mbit > LIGHT_MBIT else 0)

                def watch(_, seconds):
                    return stop and stop(seconds, lab.counters(far=self.direction == "push")[0])

                run = timed(lab, tool.command(self.source, target, self.direction, extra), self.limit, watch)
            if run.status == "ok":
                run.status = check(tool, self.source, target)
        print(f"grid {self.link} {self.direction} {name} {extra}: {run}")
        return {"status": run.status, "seconds": run.seconds}

    def fixed(self, lanes, to_beat):
        def lost(seconds, delivered):  # even if the rest came at the link's full rate
            return seconds + max(0, self.size - delivered) / (self.link.mbit * 125_000) > to_beat

        return self.copy("psync", f"-j {lanes}", lost)

    def rsync(self):
        """Where rsync is far from filling the link it can need minutes, so its time is projected from its rate."""
        settle, window, samples, projected = 1 + self.link.rtt * 12 / 1000, 2, [], []

        def slow(seconds, delivered):
            if 100_000 < delivered < 0.8 * self.size:
                samples.append((seconds, delivered))
                if seconds > samples[0][0] + settle + window:
                    start, before = next(sample for sample in samples if sample[0] >= seconds - window)
                    if 0 < delivered - before < 0.7 * self.link.mbit * 125_000 * (seconds - start):
                        projected.append(seconds + (self.size - delivered) * (seconds - start) / (delivered - before))
            return projected

        run = self.copy("rsync-gcm", stop=slow)
        if projected and run["status"] == "stopped":
            return {"status": "projected", "seconds": round(projected[0], 2)}
        return run

    def measure(self):
        default, fixed = self.copy("psync"), {}
        for lanes in fixed_lanes(self.link):
            times = [run["seconds"] for run in (default, *fixed.values()) if run["status"] == "ok"]
            fixed[str(lanes)] = self.fixed(lanes, min(times, default=self.limit))
        where = {"rtt": self.link.rtt, "mbit": self.link.mbit, "direction": self.direction, "bytes": self.size}
        return where | {"psync": default, "fixed": fixed, "rsync": self.rsync()}


def grid(rtts, rates, together, limit):
    cells = []
    for mbit in rates:
        with scratch() as source, ThreadPoolExecutor(together if mbit <= LIGHT_MBIT else 1) as pool:
            random_file(source / "data.bin", size(mbit))
            started = []
            for rtt, direction in product(rtts, DIRECTIONS):
                started.append(pool.submit(Cell(Link(rtt, mbit), direction, source, limit).measure))
                time.sleep(2)  # starting up is a light cell's busiest moment, so cells do not start at once
            cells += [future.result() for future in started]
    return {"cells": cells, "together": together}
