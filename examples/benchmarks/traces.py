"""What it costs to check jit's traces in every step, on two ranks under ZB-V."""

import argparse
from dataclasses import replace
from functools import partial
from unittest import mock

from common import device_for, launch, our_step, problem, race

import fpipe as fp
from fpipe.jit.variants import Variant

SIZES = ["32,4,16,16", "256,8,128,4"]


def hooked(fn):
    """The same stage with Python in its backward, which a dry run cannot check."""

    def stage(p, h, batch):
        if h is not None:
            h.register_hook(lambda dy: dy)
        return fn(p, h, batch)

    return stage


def compare(world, size, hooks, seconds):
    width, layers, tokens, microbatches = map(int, size.split(","))
    stages, params, batch = problem(width, layers, tokens, microbatches, world.device)
    if hooks:
        functions = {stage.fn: hooked(stage.fn) for stage in stages}
        stages = [replace(stage, fn=functions[stage.fn]) for stage in stages]
    step = our_step("zbv", stages, params, batch, world, microbatches, jit=True)
    step()

    def patched(**methods):
        with mock.patch.multiple(Variant, **methods):
            step()

    off = dict.fromkeys(["_is_check", "_python_in_backward"], lambda *_: False)
    on = {name: getattr(Variant, name) for name in off}  # both sides pay for the patching
    times = race({"checked": partial(patched, **on), "bare": partial(patched, **off)}, seconds)
    return (
        f"{size}, {'watched calls' if hooks else 'dry runs'}: {times['checked'] * 1e3:.1f} ms, "
        f"{times['checked'] / times['bare']:.3f} times a step that trusts its traces"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=SIZES, metavar="WIDTH,LAYERS,TOKENS,MICROBATCHES")
    parser.add_argument("--seconds", type=float, default=10, help="for each line")
    options = parser.parse_args()
    launch(2)
    with fp.connect(device=device_for(2)) as world:
        lines = [compare(world, size, hooks, options.seconds) for size in options.sizes for hooks in (False, True)]
        if world.process == 0:
            print("\n".join(lines))
