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
        """rsync can need minutes, so its time is projected from its rate once slow start is over."""
        settle, window, samples = 1 + self.link.rtt * 12 / 1000, 2, []

        def seen_enough(seconds, delivered):
            if delivered > 100_000:
                samples.append((seconds, delivered))
            return samples and seconds > samples[0][0] + settle + window

        run = self.copy("rsync-gcm", stop=seen_enough)
        if run["status"] != "stopped" or not samples:
            return run
        end, delivered = samples[-1]
        start, before = next(sample for sample in samples if sample[0] >= end - window)
        if delivered == before:
            return run
        rest = (self.size - delivered) * (end - start) / (delivered - before)
        return {"status": "projected", "seconds": round(end + rest, 2)}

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
