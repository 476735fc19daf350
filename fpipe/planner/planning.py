"""`plan`: measure or count, and then search the cut, the placement, the recomputation and the order."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from math import ceil, floor, inf
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from fpipe.core import keys
from fpipe.core.leaves import Elsewhere, Shard
from fpipe.core.microbatches import EMPTY, Microbatches, deal, forest_of
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.optim import Optimizer, adamw
from fpipe.pipeline import layout as layouts
from fpipe.pipeline.agreement import agree, describe_stages
from fpipe.pipeline.pipeline import Pipeline
from fpipe.pipeline.runner import with_jit
from fpipe.planner.hardware import CountedModel, Hardware
from fpipe.planner.measure import MeasuredModel, link, rehearse
from fpipe.planner.plans import Plan, PlannedPipeline
from fpipe.planner.sizes import available_bytes, other_bytes, sizes_of_leaves
from fpipe.programs.actions import B, F, I, W
from fpipe.programs.forests import Forest, has_parents, least_held
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs, amounts, simulate
from fpipe.programs.timeline import Timeline
from fpipe.runtime.collectives import BUCKET_BYTES
from fpipe.schedules import one_f_one_b
from fpipe.schedules.budgets import Budget
from fpipe.schedules.cuts import arrange
from fpipe.schedules.profiles import Layer, LinkSpeeds, Partition, Profile, Times
from fpipe.schedules.steer import steer
from fpipe.worlds.world import World

_ADAMW = adamw(1e-3)
_SMALLEST_PROBE, _LARGEST_PROBE = 1 << 12, 4 << 20  # bytes


def plan(
    stages: Sequence[Stage],
    params: Tree,
    batch: Tree,
    world: World,
    *,
    microbatches: int | None = None,
    device_memory: float | None = None,
    memory_limit: float | None = None,
    optimizer: Optimizer | None = _ADAMW,
    hardware: Hardware | None = None,
    state: Tree = None,
    frozen: Sequence[str] = (),
    sharded: bool = False,
    jit: bool | str = False,
) -> PlannedPipeline:
    """The fastest pipeline found that fits, for batches like `batch`. Its `.plan` can be printed and saved.

    All ranks call this, and get the same plan.

    Args:
        stages: The model, as `Stage`s in order. Cut it finely, and the plan joins them.
        params: The whole parameter tree, which may be on the meta device.
        batch: A typical batch. The plan is made for its parents, if it has any.
        world: The ranks, from `fp.connect` or `fp.local`.
        microbatches: How many to cut a batch into. `Microbatches` need no number.
        device_memory: The bytes that one device may use in all. By default, nine tenths of what it has.
        memory_limit: The bytes of activations that a rank may hold between actions. Without `device_memory`, it is
            the only limit, and nothing is recomputed.
        optimizer: One like that which will update the parameters, or None. By default, AdamW without `donate`.
            With one, there is also room for the last step's gradients, which a loop holds during the next.
        hardware: The machines to plan for. With it, the stages' FLOPs and bytes are counted, and nothing is timed.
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
        device_limit, limit = _bytes("device_memory", device_memory), _bytes("memory_limit", memory_limit)
        parts = batch.parts if isinstance(batch, Microbatches) else batch
        if any(getattr(leaf, "is_meta", False) for leaf in flatten(parts)[0]):
            raise Error("plan() needs a batch with values, and this one is on the meta device. Make it on the CPU.")
        model = _model(even, params, state, frozen, jit, hardware)
        stack.enter_context(keys.borrowed(model.device))
        # As in a step. A device's own thread frees its tensors when it likes, which would vary the measured bytes.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        own = max(
            deal(batch, stages, microbatches or 1, model.device, len(world.own_replicas)), key=lambda x: len(x.parts)
        )
        if not own.parts:
            raise Error(EMPTY)
        leaves = sizes_of_leaves(model, params, optimizer)
        facts = {"stages": describe_stages(stages), "parameters": model.layout.description}
        facts["options"] = f"{microbatches=}, {device_memory=}, {memory_limit=}, {hardware=}, {sharded=}"
        own_forest = Forest(own.parents, forest_of(own, by_size=True).work)
        forest = max(agree(world, "plan", facts, own_forest), key=lambda x: sum(x.work))
        layers = _layers(world, replace(model, has_parents=has_parents(own.parents)), own, own_forest, forest)
        links = hardware.links if hardware else _links(world, model.device, layers)
        other = max(world.exchange(other_bytes(model, own), "the measurements of plan"))
        del own  # A refusal's traceback would keep it on the device, where the next call would count it.
        profile = Profile(layers, leaves, links, world.replicas, sharded and world.replicas > 1, other, BUCKET_BYTES)
        if device_memory is None and memory_limit is None:
            device_limit = min(world.exchange(available_bytes(world, model.device, hardware), "the memory of plan"))

        # Time goes by the average microbatch, and memory by the largest.
        budget = Budget(profile, forest._replace(work=(1,) * len(forest.work)), device_limit, limit)
        partition = arrange(budget, world.size)
        costs = profile.costs(partition)
        schedule = budget.order(partition, costs)
        world.exchange(None, "the search of plan")

    def simulated(schedule: Schedule, costs: Costs) -> float:
        order = steer(schedule, costs, forest.relative(), keep_order=any(stage.state is not None for stage in stages))
        return simulate(order, costs, scale=forest.relative().work).end or 0

    def planned(schedule: Schedule, costs: Costs, rest: float = 0) -> Plan:
        seconds, memory = simulated(schedule, costs) + rest, tuple(budget.usage(partition, schedule, costs))
        return Plan(len(stages), partition.bounds[1:-1], schedule, costs, seconds, (*sorted(partition.remat),), memory)

    found = planned(schedule, costs)
    if len(world.members) == 1 and not hardware:  # Otherwise this process would hold the parameters of every rank.
        # In a step, stages share overheads and compete for caches and the allocator, so correct their times.
        seconds, timeline = rehearse(found.pipeline(stages, world, **options), params, batch, state, model.device)
        costs = profile.costs(partition, _corrected(profile, partition, timeline, len(forest.work)))
        rest = seconds - simulated(schedule, costs)
        plans = [planned(order, costs, rest) for order in (schedule, budget.order(partition, costs))]
        # The new times move the transfers, and so what is in flight.
        fitting = [each for each in plans if max(memory.peak for memory in each.memory) <= device_limit]
        found = min(fitting, key=lambda each: each.seconds, default=replace(found, seconds=seconds))
    first: Plan = world.exchange(None if world.process else found, "the end of plan")[0]
    return first.pipeline(stages, world, **options)


def _bytes(name: str, limit: float | None) -> float:
    return inf if limit is None or limit == inf else floor(amounts(name, [limit])[0])


def _layers(world: World, model: MeasuredModel, batch: Microbatches, own: Forest, forest: Forest) -> list[Layer]:
    """`own` is the forest of this process's batch, and `forest` the one that the plan is for."""
    mean, work = fmean(forest.work), own.work
    typical = min(range(len(work)), key=lambda m: abs(work[m] - mean))
    largest = max(range(len(work)), key=work.__getitem__)
    factor = mean / work[typical] if work[typical] else 1
    rows = [[time * factor for time in row] for row in model.times(_path(batch, typical), len(forest.work))]
    times, stages, path = _pooled(world, rows, min), model.stages, _path(batch, largest)
    sizes = eager = _pooled(world, model.memory(path), max)
    if any(stage.jit for stage in stages):
        eager = _pooled(world, replace(model, stages=[replace(x, jit=False) for x in stages]).memory(path), max)
    # Of the microbatches that a slot must hold at once, the last has no children, and so leaves no carry.
    parents = 1 - 1 / max(least_held(forest._replace(work=(1,) * len(forest.work))))
    layers = []
    for n, (stage, before) in enumerate(zip(stages, [stages[0], *stages], strict=False)):
        apart = (model.has_parents and (stage.carry or before.carry)) or stage.jit != before.jit
        layer, untraced = (Layer._make((*times[n], *table[n], stage.remat, apart, 0)) for table in (sizes, eager))
        carry, gradient = ceil(layer.carry * parents), ceil(layer.carry_gradient * parents)
        layers.append(layer._replace(carry=carry, carry_gradient=gradient, untraced=layer.shortfall(untraced)))
    return layers


def _path(batch: Microbatches, microbatch: int | None) -> list[Tree]:
    """A microbatch, after its ancestors."""
    parts = []
    while microbatch is not None:
        parts.append(batch.parts[microbatch])
        microbatch = batch.parents[microbatch]
    return parts[::-1]


def _corrected(profile: Profile, partition: Partition, timeline: Timeline, microbatches: int) -> Times:
    """The slots' times in a real step. I and W keep their ratio, since a B does not show it."""
    slots = [profile.slot(slot, partition.remat) for slot in partition.slots]
    forward, backward = [0.0] * len(slots), [0.0] * len(slots)
    for (stage, kind, _), start, end in chain(*timeline.rows):
        if kind in (F, B, I, W):
            (forward if kind is F else backward)[stage] += (end - start) / microbatches
    shares = [slot.input_grad / (slot.input_grad + slot.weight_grad or 1) for slot in slots]
    input_grad = [time * share for time, share in zip(backward, shares, strict=True)]
    return forward, input_grad, [max(0, time - i) for time, i in zip(backward, input_grad, strict=True)]


def _model(
    pipe: Pipeline, params: Tree, state: Tree, frozen: Sequence[str], jit: bool | str, hardware: Hardware | None
) -> MeasuredModel:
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
    if hardware is not None:
        if not isinstance(hardware, Hardware):
            raise Error(f"`hardware` must be an fp.Hardware, not {hardware!r}.")
        return CountedModel(stages, layout, leaves, state_layout, kept, torch.device("cpu"), hardware=hardware)
    device = world.target or next((x.device for x in leaves if isinstance(x, Tensor) and not x.is_meta), world.device)
    return MeasuredModel(with_jit(stages, jit), layout, leaves, state_layout, kept, device)


def _links(world: World, device: torch.device, layers: Sequence[Layer]) -> LinkSpeeds:
    """The probe is no larger than a message of the step, so that it fits the budget. Replicas count as neighbours."""
    probe = int(min(max(_SMALLEST_PROBE, *(layer.output for layer in layers)), _LARGEST_PROBE))
    measured = world.run([link(world.grid, member, device, probe) for member in world.members])
    ((latency, per_byte),) = _pooled(world, [list(map(max, zip(*measured, strict=True)))], median)
    bandwidth = 1 / per_byte if per_byte else None
    return LinkSpeeds(latency, bandwidth, bandwidth, on_host=device.type == "cpu")


def _pooled(world: World, rows: list[list[float]], combine: Any) -> list[list[float]]:
    """A table that every process has measured, with each cell combined over the processes."""
    tables = world.exchange(rows, "the measurements of plan")
    return [list(map(combine, zip(*same, strict=True))) for same in zip(*tables, strict=True)]
