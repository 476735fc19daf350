"""`plan`: measure, then search the cut, the placement and the order."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from math import inf
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from fpipe.core import dtensors, keys
from fpipe.core.leaves import Elsewhere, Shard
from fpipe.core.microbatches import EMPTY, Microbatches, deal, forest_of
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline import layout as layouts
from fpipe.pipeline.agreement import agree, describe_stages
from fpipe.pipeline.pipeline import Pipeline
from fpipe.pipeline.runner import with_jit
from fpipe.planner.measure import PROBE_BYTES, MeasuredModel, link, rehearse
from fpipe.planner.plans import Plan, PlannedPipeline
from fpipe.programs.actions import F
from fpipe.programs.forests import Forest
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, amounts, simulate
from fpipe.programs.timeline import Timeline
from fpipe.schedules import one_f_one_b, search
from fpipe.schedules.cuts import Partition, Profile, arrange
from fpipe.schedules.steer import steer
from fpipe.worlds.world import World


def plan(
    stages: Sequence[Stage],
    params: Tree,
    batch: Tree,
    world: World,
    *,
    microbatches: int | None = None,
    memory_limit: float | None = None,
    state: Tree = None,
    frozen: Sequence[str] = (),
    sharded: bool = False,
    jit: bool | str = False,
) -> PlannedPipeline:
    """The fastest pipeline found for batches like `batch`. Its `.plan` can be printed and saved.

    All ranks call this, and get the same plan.

    Args:
        stages: The model, as `Stage`s in order. Cut it finely, and the plan joins them.
        params: The whole parameter tree, which may be on the meta device.
        batch: A typical batch. The plan is made for its parents, if it has any.
        world: The ranks, from `fp.connect` or `fp.local`.
        microbatches: How many to cut a batch into. `Microbatches` need no number.
        memory_limit: The bytes of activations that a rank may hold. By default, what 1F1B holds on an even cut.
        state: The whole state tree, if stages have state.
        frozen: As for `Pipeline`.
        sharded: As for `Pipeline`.
        jit: As for `Pipeline`.
    """
    if microbatches is None and not isinstance(batch, Microbatches):
        raise Error("plan() needs microbatches=, the number to cut a batch into.")
    options: dict[str, Any] = {"frozen": frozen, "sharded": sharded, "jit": jit}
    ranks = getattr(world, "size", 1)
    even = Pipeline(stages, one_f_one_b(ranks, ranks if microbatches is None else microbatches), world, **options)
    with world.guard(), torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        limit = memory_limit if memory_limit in (None, inf) else amounts("memory_limit", [memory_limit])[0]
        model = _model(even, params, state, frozen, jit)
        stack.enter_context(keys.borrowed(model.device))
        own = max(
            deal(batch, stages, microbatches or 1, model.device, len(world.own_replicas)), key=lambda x: len(x.parts)
        )
        if not own.parts:
            raise Error(EMPTY)
        facts = {"stages": describe_stages(stages), "parameters": model.layout.description}
        facts["options"] = f"microbatches={microbatches}, memory_limit={limit}, sharded={sharded}"
        own_work = forest_of(own, by_size=True).work
        forest = max(agree(world, "plan", facts, Forest(own.parents, own_work)), key=lambda x: sum(x.work))
        # Time goes by the average microbatch, and memory by the largest.
        mean, forest, count = fmean(forest.work), forest.relative(), len(forest.work)
        typical = min(range(len(own_work)), key=lambda m: abs(own_work[m] - mean))
        largest = max(range(len(own_work)), key=own_work.__getitem__)
        factor = mean / own_work[typical] if own_work[typical] else 1

        rows = [[value * factor for value in row] for row in model.times(_path(own, typical), count)]
        f, i, w, output_bytes = _pooled(world, rows, median)
        after_f, after_i = _pooled(world, model.memory(_path(own, largest)), max)
        profile = _profile(world, model, Costs(f, i, w, after_f, after_i), output_bytes)
        all_largest = forest._replace(work=(1,) * count)
        if limit is None:
            costs = profile.costs(Partition((0, *even.cuts, len(stages)), even.schedule.placement))
            limit = max(simulate(steer(even.schedule, costs, all_largest, keep_order=True), costs).peak_memory)
        layout = arrange(profile, world.size, all_largest, limit)

        def simulated(schedule: Schedule, costs: Costs) -> float:
            order = steer(schedule, costs, forest, keep_order=any(stage.state is not None for stage in stages))
            return simulate(order, costs, scale=forest.work).makespan

        costs, rest = profile.costs(layout), profile.after(layout)
        schedule = search(costs, layout.placement, count, limit, parents=forest.parents)
        world.exchange(None, "the search of plan")
    if len(world.members) == 1:  # Otherwise this process would hold the parameters of every rank.
        # In a step, stages share overheads and compete for caches and the allocator, so correct their times.
        draft = Pipeline(stages, schedule, world, cuts=layout.bounds[1:-1], costs=costs, **options)
        seconds, timeline = rehearse(draft, params, batch, state, model.device)
        costs = profile.costs(layout, _corrected(profile.columns(layout), timeline, count))
        rest = seconds - simulated(schedule, costs)
        again = search(costs, layout.placement, count, limit, parents=forest.parents)
        schedule = min(schedule, again, key=lambda order: simulated(order, costs))
    found = Plan(len(stages), layout.bounds[1:-1], schedule, costs, simulated(schedule, costs) + rest)
    first: Plan = world.exchange(None if world.process else found, "the end of plan")[0]
    return first.pipeline(stages, world, **options)


def _path(batch: Microbatches, microbatch: int | None) -> list[Tree]:
    """A microbatch, after its ancestors."""
    parts = []
    while microbatch is not None:
        parts.append(batch.parts[microbatch])
        microbatch = batch.parents[microbatch]
    return parts[::-1]


def _corrected(columns: list[list[float]], timeline: Timeline, microbatches: int) -> list[list[float]]:
    """The slots' columns with the times of a real step. I and W keep their ratio, since a B does not show it."""
    _, input_grad, weight_grad, *held = columns
    forward, backward = [0.0] * len(input_grad), [0.0] * len(input_grad)
    for action, start, end in chain(*timeline.rows):
        (forward if action.kind is F else backward)[action.stage] += (end - start) / microbatches
    input_grad = [time * i / (i + w or 1) for time, i, w in zip(backward, input_grad, weight_grad, strict=True)]
    return [forward, input_grad, [max(0, time - i) for time, i in zip(backward, input_grad, strict=True)], *held]


def _model(pipe: Pipeline, params: Tree, state: Tree, frozen: Sequence[str], jit: bool | str) -> MeasuredModel:
    """Each stage stands for a rank here, so that a leaf's holders are the stages that read it."""
    stages, world = pipe.stages, pipe.world
    layouts.check_state_given(stages, state)
    (leaves, structure), (kept, state_structure) = flatten(params), flatten(state)
    layout = layouts.resolve(stages, range(len(stages)), frozen, "params", structure)
    state_layout = layouts.resolve(stages, range(len(stages)), frozen, "state", state_structure)
    layouts.check_named(layout, leaves, stages)
    for path, leaf in zip(layout.paths + state_layout.paths, leaves + kept, strict=True):
        if isinstance(leaf, Elsewhere | Shard):
            raise Error(f"plan() takes whole trees, and {path!r} is not whole. Gather it, or pass meta tensors.")
    device = world.target or next((x.device for x in leaves if isinstance(x, Tensor) and not x.is_meta), world.device)
    return MeasuredModel(with_jit(stages, jit), layout, leaves, state_layout, kept, device)


def _profile(world: World, model: MeasuredModel, layers: Costs, output_bytes: Sequence[float]) -> Profile:
    measured = world.run([link(world.grid, member, model.device) for member in world.members])
    (tiny,), (large,) = _pooled(world, [list(map(max, zip(*measured, strict=True)))], median)

    def transfer(size: float) -> float:
        return tiny + max(0, large - tiny) * size / PROBE_BYTES

    tied: dict[tuple[int, ...], int] = {}
    for index, readers in enumerate(model.layout.holders):
        if len(readers) > 1 and model.trains(index):
            tied[readers] = tied.get(readers, 0) + dtensors.local(model.leaves[index]).nbytes
    ties = [(readers, 2 * transfer(size)) for readers, size in tied.items()]
    # gloo copies with the cores that compute, where NCCL works beside them.
    return Profile(layers, list(map(transfer, output_bytes)), model.device.type == "cpu", ties)


def _pooled(world: World, rows: list[list[float]], combine: Any) -> list[list[float]]:
    """The columns of a table that every process has measured, with each cell combined over the processes."""
    tables = world.exchange(list(zip(*rows, strict=True)), "the measurements of plan")
    return [list(map(combine, zip(*columns, strict=True))) for columns in zip(*tables, strict=True)]
