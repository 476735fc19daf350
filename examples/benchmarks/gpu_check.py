"""Runs the CUDA tests and some benchmarks on this machine's GPUs, in under ten minutes, and writes a report.

make gpu-check
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TEST_SECONDS, BENCHMARK_SECONDS = 380, 60
LAST_LINES = 40
ON_STANDIN = "libcuda.so.1" in os.environ.get("LD_PRELOAD", "")  # Its kernels are the CPU's, so it gets small sizes.


def run(words, seconds):
    """A command's output, and whether it succeeded within the time."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, *map(str, words)], cwd=ROOT, start_new_session=True, **pipes) as process:
        try:
            return process.communicate(timeout=seconds)[0], process.returncode == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # so that pytest sums up, and torchrun ends its processes
        try:
            output = process.communicate(timeout=5)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output = ""
        return f"{output}\nStopped after {seconds} s.", False


def machine():
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    listed = ", ".join(f"{cards.count(card)} x {card}" for card in dict.fromkeys(cards))
    if ON_STANDIN:
        listed = "none. This is the stand-in, and no figure here is a GPU's"
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    versions = f"torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}, Python {platform.python_version()}"
    return [f"- GPUs: {listed}", f"- {versions}, {platform.platform()}"]


def commands():
    """Each section's title, command and seconds. The tests of failures take longest, so they come last."""
    files = [f"tests/cuda/test_cuda_{name}.py" for name in ("steps", "costs", "kernels", "failures")]
    yield "Tests", ["-m", "pytest", "-q", "--tb=line", *files], TEST_SECONDS
    sizes = ["64,32"] if ON_STANDIN else ["256,128", "1024,2048"]
    yield "The split backward", [HERE / "split.py", "--quick", "--seconds=2", *sizes], BENCHMARK_SECONDS
    if torch.cuda.device_count() > 1:  # Two ranks on one GPU would time the driver's switching between them.
        sizes = ["64,4,16,4"] if ON_STANDIN else ["256,8,128,8", "1024,8,1024,8"]
        schedules = ["--peer", "one_f_one_b", "zbv", "--ours", "one_f_one_b", "zb_h1", "zbv"]
        yield "A step on two GPUs", [HERE / "step.py", *sizes, "--seconds=3", *schedules], BENCHMARK_SECONDS
        yield "Memory on two GPUs", [HERE / "memory.py", sizes[0]], BENCHMARK_SECONDS


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--report", type=Path, default="gpu-report.md", help="default: %(default)s")
    report = parser.parse_args().report
    if not torch.cuda.is_available():
        sys.exit(
            f"torch {torch.__version__} finds no GPU. If the driver is too old for it, choose another build, as in "
            "`make gpu-check CUDA_TORCH=torch==2.11.0`. Without a GPU, `make test-cuda` runs the tests on a stand-in."
        )
    lines, passed = ["# fpipe on this machine's GPUs", "", *machine()], True
    for title, words, seconds in commands():
        print(f"{title} ...", flush=True)
        start = time.monotonic()
        output, succeeded = run(words, seconds)
        heading = f"## {title}: {'passed' if succeeded else 'FAILED'}, {time.monotonic() - start:.0f} s"
        lines += ["", heading, "", *(f"    {line[:200]}" for line in output.splitlines()[-LAST_LINES:])]
        passed &= succeeded
        report.write_text("\n".join(lines) + "\n")
    print(f"{report.read_text()}\nThis is in {report}.")
    sys.exit(not passed)
