"""A two-rank training step beside DeepSpeed's pipeline engine and torch's, taking turns in one run.

DeepSpeed's step includes the update, so every side ends with one of plain SGD. It needs the extra `bench`.
"""

import argparse
import itertools
import os

import torch
import torch.nn.functional as F
from common import Block, device_for, launch, peer_step, problem, race

import fpipe as fp

SIZES = ["32,4,16,16", "128,8,64,8", "256,8,128,4", "768,4,128,4"]
RATE = 1e-3


def deepspeed_step(params, batch, microbatches):
    """Its only schedule is 1F1B. It sums nothing over replicas, clips nothing and logs nothing here."""
    import deepspeed
    from deepspeed.pipe import PipelineModule

    deepspeed.init_distributed(torch.distributed.get_backend())
    module = PipelineModule(list(map(Block, params)), num_stages=2, loss_fn=F.mse_loss, partition_method="uniform")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": microbatches,
        "gradient_clipping": 0,
        "steps_per_print": 10**9,
    }
    optimizer = torch.optim.SGD(module.parameters(), RATE)
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config)[0]
    rows = itertools.cycle(zip(batch["x"].split(1), batch["y"].split(1), strict=True))
    return lambda: engine.train_batch(rows)


def our_step(name, stages, params, batch, world, microbatches, jit):
    pipe = fp.Pipeline(stages, fp.schedules.BY_NAME[name](world.size, microbatches), world, jit=jit)
    optimizer, own = fp.optim.sgd(RATE, donate=True), pipe.shard(params)
    state = optimizer.init(own)

    def step():
        nonlocal own, state
        loss, grads = pipe.value_and_grad(own, batch, key=0)
        own, state = optimizer.update(grads, state, own)
        return loss

    return step


def compare(world, size, seconds):
    width, layers, tokens, microbatches = map(int, size.split(","))
    stages, params, batch = problem(width, layers, tokens, microbatches, world.device)
    steps = {("DeepSpeed", "one_f_one_b"): deepspeed_step(params, batch, microbatches)}
    for name in "one_f_one_b", "zbv":
        steps["torch", name] = peer_step(name, params, batch, world, microbatches, rate=RATE)
        for side, jit in {"eager": False, "jit": True}.items():
            steps[side, name] = our_step(name, stages, params, batch, world, microbatches, jit)
    for _ in range(2):  # The second losses agree only if the updates do.
        losses = [step() for (side, _), step in steps.items() if side != "torch"]
        torch.testing.assert_close(losses, losses[:1] * len(losses))
    best = {}
    for (side, _), time in race(steps, seconds, warm=1).items():
        best[side] = min(time, best.get(side, time))
    times = ", ".join(f"{side} {time * 1e3:.1f}" for side, time in best.items())
    ratios = " and ".join(f"{best['DeepSpeed'] / best[side]:.2f} {side}" for side in ("eager", "jit"))
    return f"width, layers, tokens, microbatches = {size}: {times} ms. DeepSpeed over fpipe: {ratios}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="WIDTH,LAYERS,TOKENS,MICROBATCHES")
    parser.add_argument("--seconds", type=float, default=10, help="for each size")
    options = parser.parse_args()
    launch(2)
    os.environ.setdefault("DS_ACCELERATOR", device_for(2))
    with fp.connect(device=device_for(2)) as connected:
        for chosen in options.sizes:
            line = compare(connected, chosen, options.seconds)
            if connected.process == 0:
                print(line, flush=True)
