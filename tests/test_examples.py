"""The GPT example learns, the same way with and without a pipeline, from an installed wheel."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.multiprocess
def test_the_gpt_learns_alike_on_two_ranks_and_on_one_from_a_wheel(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "fpipe", source / "fpipe", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    shutil.rmtree(source)
    shutil.copy(ROOT / "examples" / "train_gpt.py", tmp_path)
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 50)

    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "OMP_NUM_THREADS": "1"}
        done = subprocess.run([sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert str(tmp_path / "site") in run("-c", "import fpipe; print(fpipe.__file__)")
    script = [
        "train_gpt.py",
        "--text=text.txt",
        "--steps=75",
        "--width=32",
        "--layers=2",
        "--context=16",
        "--device=cpu",
    ]
    piped = run("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *script, "--max-tokens=64")
    plain = run(*script, "--schedule=gpipe", "--microbatches=1")
    losses = [[float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in (piped, plain)]
    assert "zbv on cpu: ranks=2" in piped and "tokens/s" in piped and "The " in piped.splitlines()[-1]
    assert losses[0][-1] < losses[0][0] / 2
    assert max(abs(a - b) for a, b in zip(*losses, strict=True)) < 2e-3
