"""Each method of a two-rank pipeline, in milliseconds, on an ordinary tree and on one with ten times the leaves."""

import argparse
import time

from common import device_for, launch, peer_step, problem, race

import fpipe as fp


def once(world, fn):
    world.exchange(None)
    start = time.perf_counter()
    result = fn()
    return result, max(world.exchange(time.perf_counter() - start))


def sweep(world, layers):
    stages, whole, batch = problem(32, layers, 16, 4, world.device)
    times = {}
    pipe, times["Pipeline()"] = once(world, lambda: fp.Pipeline(stages, fp.schedules.zbv(2, 4), world))
    params, times["shard"] = once(world, lambda: pipe.shard(whole))
    (_, grads), times["first step"] = once(world, lambda: pipe.value_and_grad(params, batch))
    traced = fp.Pipeline(stages, pipe.schedule, world, jit=True)
    _, times["first step, jit"] = once(world, lambda: traced.value_and_grad(params, batch))
    _, times["plan"] = once(world, lambda: fp.plan(stages, whole, batch, world, microbatches=4))
    peer = peer_step("zbv", whole, batch, world, 4)
    _, times["the peer's first step"] = once(world, peer)
    runners = {
        "value_and_grad": lambda: pipe.value_and_grad(params, batch),
        "value_and_grad, jit": lambda: traced.value_and_grad(params, batch),
        "the peer's step": peer,
        "loss": lambda: pipe.loss(params, batch),
        "apply": lambda: pipe.apply(params, batch),
        "global_norm": lambda: pipe.global_norm(grads),
        "gather": lambda: pipe.gather(params),
    }
    return times | race(runners, 3, least=3, warm=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[24, 240])
    options = parser.parse_args()
    launch(2)
    start = time.perf_counter()
    with fp.connect(device=device_for(2)) as world:
        connected = time.perf_counter() - start
        columns = [sweep(world, layers) for layers in options.layers]
        if world.process == 0:
            print(f"{'leaves':24}" + "".join(f"{12 * layers:10}" for layers in options.layers))
            print(f"{'connect':24}{connected * 1e3:10.1f}")
            for name in columns[0]:
                print(f"{name:24}" + "".join(f"{column[name] * 1e3:10.1f}" for column in columns))
