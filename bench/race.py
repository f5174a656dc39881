"""Races tools on one scenario: interleaved, each run in a fresh lab, every copy checked."""

from dataclasses import asdict, replace

from .datasets import call, copy, dataset, scratch
from .hosts import Lab
from .measure import check, fingerprint, timed, touch_memory
from .scenarios import SCENARIOS
from .tools import TOOLS


def attempt(scenario, tool, target, limit):
    with Lab(replace(scenario.link, cc=tool.cc)) as lab:
        command = tool.command(dataset(scenario.data), target, scenario.direction)
        touch_memory(scenario.written_mib)
        return timed(lab, command, limit)


def race(name, tools, runs, context, limit):
    """Returns each tool's runs. A tool that fails or passes the limit is not run again."""
    scenario = SCENARIOS[name]
    source = dataset(scenario.data)
    tools = tools or scenario.needed
    once = [tool for tool in scenario.context if context and tool not in tools]
    results = {}
    with scratch() as folder:
        target, mirror = folder / "target", None
        for tool_name in tools * runs + once:
            tool, earlier = TOOLS[tool_name], results.get(tool_name, [])
            if not tool.path:
                print(f"{name} {tool_name}: not installed")
                continue
            if earlier and earlier[-1]["status"] != "ok":
                continue
            # Where nothing has changed, one mirror serves every run for as long as none writes to it.
            if mirror is None:
                call("rm", "-rf", target)
                if scenario.before:
                    copy(dataset(scenario.before), target)
                else:
                    target.mkdir()
                mirror = fingerprint(target) if scenario.before == scenario.data else None
            run = attempt(scenario, tool, target, limit)
            if mirror is None or fingerprint(target) != mirror:
                mirror = None
                if run.status == "ok":
                    run.status = check(tool, source, target)
            print(f"{name} {tool_name}: {run}")
            results[tool_name] = [*earlier, asdict(run)]
    return results
