"""Runs one process's program, and then shares the results with the others."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.reducers import MetricAccumulator
from fpipe.programs.actions import Action
from fpipe.runtime import communication, computes
from fpipe.runtime.collectives import share
from fpipe.runtime.contexts import run_handler
from fpipe.runtime.effects import Close, Compute, Effects, Failed
from fpipe.runtime.program import Opcode, Program
from fpipe.runtime.seeds import correction
from fpipe.runtime.step import Inputs, Step, StepContext

_END = "the end of the step"


class Outcome(NamedTuple):
    metrics: MetricAccumulator
    grads: dict[int, Tensor]  # by place: this process's part, in the dtype of the sums
    state: dict[int, Any]
    counts: tuple[float, ...] = ()  # of each Mean in the loss
    estimate: float = 0  # what stood for 1 / count
    nonlinear: bool = False  # whether any stage's backward is not linear in its cotangent
    saw_nan: bool = False  # whether any microbatch's total was NaN
    # None unless a stage did something new, so that the step must run again. Then what `Engines.begin` takes.
    again: list[bytes] | None = None
    factor: float = 1  # what has turned the sums into `grads`


def interpret(program: Program, context: StepContext, inputs: Inputs) -> Effects[Outcome]:
    step = Step(program, context, inputs)
    timed = context.timer is not None or internals.profiling()
    failed = False
    yield program.opening
    for instruction in program.instructions:
        op, action = instruction.op, instruction.action
        if isinstance(op, Opcode):
            yield from communication.HANDLERS[op](step, instruction)
        elif not step.recovery.failed:
            yield Compute(action)
            try:
                with _timed(step, action) if timed else nullcontext():
                    if handler := computes.HANDLERS.get(action.kind):
                        handler(step, instruction)
                    else:
                        yield from run_handler(step, instruction, op)
            except Exception as error:
                error.add_note(f"fpipe: raised in action {action}, {program.describe(action)}.")
                step.recovery.fail(error)
        if step.recovery.failed and not failed:
            failed = True
            yield Failed(step.recovery.error, len(program.replicas) > 1 and not context.engines.have_all_run())
    yield Close()
    yield from step.recovery.raise_failure(_END)
    step.check_unchanged()
    again = context.engines.finish(sharded=program.assignment.sharded)
    return (yield from _conclude(step, again=again))


@contextmanager
def _timed(step: Step, action: Action) -> Iterator[None]:
    timer = step.context.timer
    with torch.profiler.record_function(str(action)), timer(step.program.me, action) if timer else nullcontext():
        yield


def _conclude(step: Step, *, again: bool) -> Effects[Outcome]:
    """Combine the loss, the metrics and the state over the replicas, and correct the gradients for the count."""
    me, grid, context = step.program.me, step.program.assignment.grid, step.context
    rules, replicas, state = step.program.assignment.state.rules, range(grid.replicas), step.new_state()
    offer: dict[Any, Any] = {"nonlinear": True} if context.engines.nonlinear else {}
    if again:
        offer["again", me.process] = list(context.engines.leftovers.news)
    if step.metrics is not None and not me.tp_rank:
        offer["estimate"] = step.seeds.estimate
        offer["metrics", me.replica], offer["NaN", me.replica] = step.metrics, step.seeds.saw_nan()
    if grid.replicas > 1 and state:
        offer["state", me.process] = rules.offer(me.replica, step.inputs.state, state)
    shared = yield from share(offer, me.process, context.device, _END)

    requests = [news for key, news in shared.items() if key[0] == "again"]
    news = [item for request in requests for item in request] if requests else None
    if news is None:
        context.engines.conclude()
    working = [replica for replica in replicas if ("metrics", replica) in shared]  # the others had no microbatches
    metrics = reduce(MetricAccumulator.merge, (shared["metrics", replica] for replica in working))
    if grid.replicas > 1:
        pipelines = [grid.group(range(grid.ranks), [replica], [me.tp_rank]) for replica in replicas]
        offers = [{index: x for p in ranks for index, x in shared.get(("state", p), {}).items()} for ranks in pipelines]
        state = rules.combine(offers, state, working)
    if context.start is None:
        return Outcome(metrics, step.grads, state, again=news)
    counts, estimate = tuple(map(float, metrics.counts() if context.gives_loss else ())), float(shared["estimate"])
    if (factor := correction(context.start, estimate, counts)) != 1 and step.grads:
        internals.multiply_each(list(step.grads.values()), factor)
    saw_nan = any(shared["NaN", replica] for replica in working)
    return Outcome(metrics, step.grads, state, counts, estimate, "nonlinear" in shared, saw_nan, news, factor)
