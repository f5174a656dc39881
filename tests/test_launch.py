"""How agents reach a server."""

import ast
import os

import pytest

from psync.engines.native import shipping


def without_docstrings(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None
    return [(ast.dump(node), node.lineno) for node in tree.body]


def test_shipped_source_is_the_same_code():
    for path in shipping.FOLDER.glob("[a-z]*.py"):
        assert without_docstrings(shipping.source_of(path.stem)) == without_docstrings(path.read_bytes()), path


@pytest.mark.parametrize("reachable", [True, False])
def test_further_lanes_are_forked_or_else_start_afresh(runner_for, tmp_path, reachable):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/big").write_bytes(data := os.urandom(48 << 20))
    python, log = tmp_path / "python", tmp_path / "log"
    wrong_name = "" if reachable else '[ "$2" = -S ] && set -- "$1" "$2" "$3" "$4" elsewhere'
    python.write_text(f'#!/bin/sh\necho "$2" >>{log}\n{wrong_name}\nexec python3 "$@"\n')
    python.chmod(0o755)
    flags = ["-a", "-j3", "--bwlimit=32M", f"--remote-python={python}"]
    runner_for("push").sync(flags, f"{tmp_path}/src/", tmp_path / "dest")
    assert (tmp_path / "dest/big").read_bytes() == data
    started = log.read_text().split()
    assert "-S" in started
    assert started.count("-X") == (1 if reachable else 3)
