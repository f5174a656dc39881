"""Runs one command with the real rsync and with psync, each on a fresh copy of one tree, and compares the outcomes."""

import os
import re
import subprocess

import pytest

from tests.trees import build, departures, remove, snapshot

_ITEM = re.compile(rb"^(?:[<>ch.][fdLDS][a-zA-Z.+ ?]{9}|\*deleting  ) .*", re.MULTILINE)


def items(output):
    """The itemized lines, whichever way the files went."""
    return {re.sub(rb"^<", b">", line) for line in _ITEM.findall(output)}


class World:
    """A folder that holds the sources, the destination and all else that a command names. Paths are relative to it,
    and "{}" in a flag stands for it."""

    def __init__(self, runner, root):
        self.runner, self.root, self.can = runner, root, runner.can

    def __truediv__(self, path):
        return self.root / path

    def build(self, tree):
        remove(self.root)
        build(self.root, tree)

    def snapshot(self, path="", ignore=()):
        return snapshot(self.root / path, (*self.can.lost, *ignore))

    def _words(self, flags, sources, dest):
        flags = [flag.replace("{}", str(self.root)) for flag in (flags.split() if isinstance(flags, str) else flags)]
        sources = sources if isinstance(sources, list) else [sources]
        return flags, [os.path.join(self.root, path) for path in sources], os.path.join(self.root, dest)

    def sync(self, flags, sources="src/", dest="dst/", code=0, **popen):
        """Skips the test where the route refuses a flag, once it is clear that the refusal changed nothing."""
        words = self._words(flags, sources, dest)
        if refused := self.runner.refused(words[0]):
            before = self.snapshot()
            assert self.runner.sync(*words, code=None, **popen).returncode in (1, 4)
            assert departures(before, self.snapshot()) == []
            pytest.skip(f"{self.runner.route} refuses {' '.join(refused)}")
        return self.runner.sync(*words, code=code, **popen)

    def rsync(self, flags, sources="src/", dest="dst/"):
        flags, sources, dest = self._words(flags, sources, dest)
        command = [*self.runner.launcher, "rsync", *flags, *sources, dest]
        return subprocess.run(command, capture_output=True, env={**self.runner.env, "LC_ALL": "C.UTF-8"}, timeout=60)

    def like_rsync(self, flags, tree, sources="src/", dest="dst/", code=0, itemized=True, ignore=()):
        """Asserts that both leave the same world, itemize the same changes, and exit with `code`."""
        flags = (flags.split() if isinstance(flags, str) else flags) + ["-i"] * itemized
        self.build(tree)
        theirs = self.rsync(flags, sources, dest)
        assert theirs.returncode == code, theirs.stderr
        expected = self.snapshot(ignore=ignore)
        self.build(tree)
        ours = self.sync(flags, sources, dest, code)
        assert departures(expected, self.snapshot(ignore=ignore)) == []
        assert sorted(items(ours.stdout)) == sorted(items(theirs.stdout))
        return ours

    def assert_mirrored(self, source="src", dest="dst", ignore=()):
        assert departures(self.snapshot(source, ignore), self.snapshot(dest, ignore)) == []
