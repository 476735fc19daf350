"""Runs the benchmarks one after another, on GPUs if there are enough, and plots the step benchmark."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# The processes to start for each; 0 if it needs one, or starts its own.
BENCHMARKS = dict.fromkeys(
    ["split", "step", "memory", "scaling", "traces", "sharding", "real_text", "sequences", "planning", "sweep"], 0
)
BENCHMARKS |= {"failures": 0, "search": 0, "lowering": 0, "optimizer": 0, "modules": 2, "checkpoints": 2, "startup": 4}
BENCHMARKS |= {"language_model": 0, "generation": 0, "head": 0, "budget": 0, "cluster": 0, "functions": 0}
BENCHMARKS |= {"folders": 0, "second_peer": 0}
SIDES = {
    "peer": ("torch.distributed.pipelining", "#999999"),
    "eager": ("fpipe", "#4477aa"),
    "jit": ("fpipe, jit", "#228833"),
}


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    panels = {"Each side's best schedule": lambda times: min(times.values()), "ZB-V": lambda times: times["zbv"]}
    for axes, (title, pick) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for shift, (side, (label, colour)) in enumerate(SIDES.items(), -1):
            heights = [pick(result[side]) / result["floor"][""] for result in results.values()]
            bars = axes.bar([at + 0.28 * shift for at in range(len(results))], heights, 0.28, label=label, color=colour)
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xticks(range(len(results)), [size.split(",")[0] for size in results])
        axes.set(title=title, xlabel="width")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("step time over the floor (lower is better)")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(BENCHMARKS), help=f"default: {' '.join(BENCHMARKS)}")
    parser.add_argument("--plot", type=Path, default="step.png", help="default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        times = Path(folder, "step.json")
        for name in options.names:
            print(f"\n== {name}", flush=True)
            count = BENCHMARKS[name]
            launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"] if count else []
            extra = ["--json", times] if name == "step" else []
            subprocess.run([sys.executable, *launcher, HERE / f"{name}.py", *extra], check=True)
        if times.exists():
            plot(json.loads(times.read_text()), options.plot)
