"""What ten kills cost: bytes on the wire against an unbroken run."""

import random
from dataclasses import asdict

from .datasets import dataset, scratch
from .hosts import Lab, Link
from .measure import check, timed
from .tools import TOOLS

LINK = Link(40, 200)
KILLS = 10
DATA = {"big": "One 1 GiB file", "tree": "The Linux source"}


def interrupted(source, points, limit):
    """Copy, killing psync each time that the bytes on the wire pass one of `points`, and starting it again at once."""
    psync, seconds, kills = TOOLS["psync"], 0, 0
    with scratch() as target, Lab(LINK) as lab:
        command = psync.command(source, target, "push")
        for point in [*points, float("inf")]:
            run = timed(lab, command, limit, lambda *_, point=point: lab.wire_bytes() >= point)
            seconds += run.seconds
            if run.status != "stopped" or run.seconds >= limit:
                break
            kills += 1
        run.seconds, run.wire_mb = round(seconds, 2), round(lab.wire_bytes() / 1e6, 3)
        if run.status == "ok":
            run.status = check(psync, source, target)
    return {key: asdict(run)[key] for key in ("status", "seconds", "wire_mb")} | {"kills": kills}


def kills(seed, limit):
    pick, results = random.Random(seed), {}
    for name in DATA:
        unbroken = interrupted(dataset(name), [], limit)
        results[name] = {"unbroken": unbroken}
        if unbroken["status"] == "ok":
            # Moments are drawn in bytes, not seconds, so that every kill lands before the copy is complete.
            points = sorted(pick.uniform(0, 0.98e6 * unbroken["wire_mb"]) for _ in range(KILLS))
            results[name]["killed"] = interrupted(dataset(name), points, limit)
        print(f"kills {name}: {results[name]}")
    return {"seed": seed, "copies": results}
