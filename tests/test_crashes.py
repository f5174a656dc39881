"""A sample of the seeded crash test, one seed for each kind of fault. PSYNC_CRASH_SEEDS sets how many."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SEEDS = int(os.environ.get("PSYNC_CRASH_SEEDS", 8))


@pytest.mark.timeout(120 + 30 * SEEDS)
def test_no_fault_damages_a_file_and_the_next_run_converges():
    command = [sys.executable, "-m", "tests.crashes", "0", str(SEEDS)]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" struck ") > SEEDS / 2, done.stdout
