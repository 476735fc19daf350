"""Time building, checking and lowering ZB-V, beside torch.distributed.pipelining doing the same.

Both sides make every rank's row, with transfers, gradient reductions, unshards and reshards.
"""

import argparse
import gc
import time
from types import SimpleNamespace

from torch.distributed.pipelining import ScheduleZBVZeroBubble

from fpipe import schedules
from fpipe.programs.lower import lower


def ours(ranks, microbatches):
    return lower(schedules.zbv(ranks, microbatches), sharded=True)


def peer(ranks, microbatches):
    # The constructor reads only these sizes from its stages, so no process group is needed.
    sizes = {"num_stages": 2 * ranks, "group_size": ranks, "group_rank": 0, "submod": None}
    return ScheduleZBVZeroBubble([SimpleNamespace(stage_index=n, **sizes) for n in (0, 2 * ranks - 1)], microbatches)


def ours_uncollected(ranks, microbatches):
    """Shows how the work itself grows: the collector's full passes visit all of torch's objects too."""
    gc.disable()
    ours(ranks, microbatches)
    gc.enable()


def seconds(build, *sizes):
    gc.collect()
    start = time.perf_counter()
    build(*sizes)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["4x16", "16x64", "32x128", "64x256"], help="RANKSxMICROBATCHES")
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many runs counts")
    args = parser.parse_args()
    print("ranks  microbatches  computes  fpipe s  torch s  torch/fpipe  fpipe us/compute  without gc")
    for size in args.sizes:
        ranks, microbatches = map(int, size.split("x"))
        builds = ours, peer, ours_uncollected
        runs = [[seconds(build, ranks, microbatches) for build in builds] for _ in range(args.repeats)]
        a, b, bare = map(min, zip(*runs, strict=True))
        computes = 6 * ranks * microbatches
        each = f"{a / computes * 1e6:18.1f}{bare / computes * 1e6:12.1f}"
        print(f"{ranks:5}{microbatches:14}{computes:10}{a:9.3f}{b:9.3f}{b / a:13.1f}{each}")


if __name__ == "__main__":
    main()
