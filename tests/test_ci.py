import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CI runs on Linux only")


def side_by_side(*commands):
    script = Path(__file__).parents[1] / ".ci" / "side_by_side.py"
    return subprocess.run([sys.executable, script, *commands], capture_output=True, text=True)


def test_each_step_has_one_core_and_its_whole_log():
    steps = [f"echo {name}; sleep 0.05; grep Cpus_allowed_list /proc/self/status >&2" for name in "abc"]
    done = side_by_side(*steps)
    logs = re.findall(r"^(\w)\nCpus_allowed_list:\t(\d+)$", done.stdout, re.MULTILINE)
    assert done.returncode == 0 and sorted(name for name, _ in logs) == ["a", "b", "c"]
    assert {int(core) for _, core in logs} <= os.sched_getaffinity(0)


@pytest.mark.parametrize("step", ["exit 3", "false | true", "false; true", "kill -9 $$", "no-such-command"])
def test_any_failure_fails_the_run_and_is_named(step):
    done = side_by_side(step, r"printf 'later \xff'")
    assert (done.returncode, done.stderr) == (1, f"These failed:\n  {step}\n")
    assert "\nlater " in done.stdout
