"""A training script for the tests that start torchrun: it saves after every step and resumes where it stopped.

Arguments: the checkpoint's folder, the number of steps, and what to do once at step 3 ("die" or "pause").
"""

import os
import signal
import sys
import time
from pathlib import Path

from models import model, tokens

import fpipe as fp


def train(world, folder, steps, trouble=None):
    stages, params = model()
    pipe = fp.Pipeline(stages, fp.schedules.zbv(world.size, 2), world)
    optimizer, params = fp.optim.adamw(0.01), pipe.shard(params)
    run = {"params": params, "opt": optimizer.init(params)}
    if resumed := folder.exists():
        run = pipe.load(folder, run)
    for step in range(run["opt"]["step"], steps):
        if step == 3 and not resumed and world.rank == 1 and trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 3 and not resumed and trouble == "pause":
            print(f"paused {os.getpid()}\n", end="", flush=True)
            time.sleep(2)
        loss, grads = pipe.value_and_grad(run["params"], tokens(seed=step))
        run["params"], run["opt"] = optimizer.update(grads, run["opt"], run["params"])
        pipe.save(folder, run)
    print(f"resumed={resumed} loss={loss:.9f}\n", end="", flush=True)
    return f"loss={loss:.9f}"


if __name__ == "__main__":
    with fp.connect(device="cpu", timeout=6) as world:
        train(world, Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
