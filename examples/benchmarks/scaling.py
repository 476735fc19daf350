"""Time and memory as microbatches and steps grow, and the cost of the checks, on two ranks."""

import gc
import resource
from contextlib import ExitStack
from functools import partial
from pkgutil import resolve_name
from unittest import mock

import torch
from common import Allocations, device_for, launch, our_step, problem, race

import fpipe as fp


def microbatches(world, name):
    steps, peaks = {}, {}
    for count in (8, 80):
        step = steps[count] = our_step(name, *problem(64, 4, 64, count, world.device), world, count)
        step()
        with Allocations(world.device) as allocations:
            step()
        peaks[count] = max(world.exchange(allocations.peak))
    times = race(steps, 4)
    return f"{name}, 80 microbatches over 8: time {times[80] / times[8]:.2f}, peak memory {peaks[80] / peaks[8]:.2f}"


def checks(world, size, jit):
    """A step, beside one without agreement, the audit, the check of traces, fresh containers and seeding."""
    step = our_step("zbv", *problem(*size, world.device), world, size[-1], jit=jit)
    step()
    exchange = type(world)._exchange

    def results_only(self, value, label, **options):
        return exchange(self, value, label, **options) if label == "the end of the step" else [value]

    def unaudited(self, x, context, states):
        if self._traced:
            return self._traced(x, context, states)
        y, tape = self._record(x, context, states, None)
        return y, tape.pull

    off = {
        "worlds.distributed.DistributedWorld._exchange": results_only,
        "pipeline.opening.describe_batch": lambda *_, **__: "",
        "pipeline.opening.sample_copies": lambda *_: {},
        "runtime.step.Step._read_only_tensors": lambda _: [],
        "audit.audited.Audited.__call__": unaudited,
        "jit.variants.Variant._is_check": lambda *_: False,
        "vjp.segments.fresh": lambda tree: tree,
        "vjp.segments.changed_path": lambda *_: None,
        "vjp.segments.MicrobatchContext.seed": lambda *_: None,
    }

    def switched(patches):
        with ExitStack() as stack:
            for name, replacement in off.items():  # both sides pay for the patching
                stack.enter_context(
                    mock.patch(f"fpipe.{name}", replacement if patches else resolve_name(f"fpipe.{name}"))
                )
            step()

    # A step's place in a round moves its time by about as much as the checks do, so each side takes both places.
    times = race({place: partial(switched, bare) for place, bare in enumerate((False, True, True, False))}, 25)
    ratio = (times[0] + times[3]) / (times[1] + times[2])
    return f"width {size[0]}, jit={jit}: a step takes {ratio:.3f} times as long as one without checks"


def steps(world):
    stages, params, _ = problem(64, 4, 1, 1, world.device)
    pipe = fp.Pipeline(stages, fp.schedules.zbv(2, 4), world)
    params, peaks = pipe.shard(params), {}
    gc.disable()
    for step in range(1, 1001):
        parts = [torch.randn(1, length, 64) for length in torch.randint(1, 65, (4,)).tolist()]
        pipe.value_and_grad(params, fp.Microbatches({"x": x, "y": x} for x in parts))
        if step in (100, 500, 1000):
            peaks[step] = max(world.exchange(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)) / 1024
    listed = ", ".join(f"{peak:.1f} MiB after {step}" for step, peak in peaks.items())
    return f"steps with changing shapes and no garbage collector, peak resident memory: {listed}"


if __name__ == "__main__":
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        # The steps come first: the profiler that counts allocations would hide their peak.
        lines = [steps(world), microbatches(world, "one_f_one_b"), microbatches(world, "zbv")]
        lines += [checks(world, size, jit) for size in ((256, 8, 128, 4), (32, 4, 16, 16)) for jit in (False, True)]
        if world.process == 0:
            print("\n".join(lines))
