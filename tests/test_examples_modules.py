"""The examples that use from_module, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(processes, script, *args):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"] if processes > 1 else []
    command = [sys.executable, *torchrun, EXAMPLES / script, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.multiprocess
def test_a_resnet_learns_and_is_tested_with_its_statistics():
    accuracy = re.search(r"test accuracy (\S+)", run(2, "train_vision.py"))[1]
    assert float(accuracy) > 0.9
