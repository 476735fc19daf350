"""Takes a step from the caller's trees to the ranks of a world, and back."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import keys
from fpipe.core.cutting import guessed_fields
from fpipe.core.hooks import after_hooks, hooked_paths
from fpipe.core.leaves import Elsewhere, data_of, differentiable, local_of, with_local
from fpipe.core.microbatches import Microbatches, deal, flat_batch, forest_of
from fpipe.core.reducers import Cotangents, MetricAccumulator
from fpipe.core.stage import Stage
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline.agreement import agree, describe_stages, digest
from fpipe.pipeline.batches import check_what_was_read, describe_batch, is_costly
from fpipe.pipeline.counting import differentiate, needs_counts, start_from
from fpipe.pipeline.differentiable import first_order
from fpipe.pipeline.fields import check_fields
from fpipe.pipeline.gradients import summed, views_of, zeros_for
from fpipe.pipeline.layout import (
    check_copies,
    check_held,
    check_named,
    check_state_given,
    check_tensors,
    resolve,
    sample_copies,
)
from fpipe.pipeline.metering import Meter
from fpipe.pipeline.programs import Forests, Programs
from fpipe.pipeline.recording import ActionTimer
from fpipe.programs.forests import Forest
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs
from fpipe.programs.timeline import Timeline
from fpipe.runtime.engines import Engines
from fpipe.runtime.layout import TreeLayout
from fpipe.runtime.loop import Outcome, interpret
from fpipe.runtime.program import Assignment
from fpipe.runtime.seeds import Start
from fpipe.runtime.step import Inputs, StepContext
from fpipe.vjp.batches import BatchSums
from fpipe.worlds.world import World

CALL, BACKWARD = "pipe(...)", "the backward of pipe(...)"  # names of calls


class Tracked(NamedTuple):
    """The places of the leaves that require grad."""

    params: frozenset[int] = frozenset()
    batch: frozenset[int] = frozenset()
    anywhere: bool = False  # whether any process has one


class MethodCall(NamedTuple):
    """A method of the pipeline, and its options."""

    name: str
    key: int | None
    count: Any = None
    loss_scale: Any = 1.0
    meter: Meter | None = None
    position: str = ""  # under vmap
    tracked: Tracked | None = None  # in a backward, what the call has found
    cotangents: Cotangents | None = None  # in a backward

    @property
    def has_backward(self) -> bool:
        return self.name not in ("apply", CALL)

    @property
    def has_loss(self) -> bool:
        """Whether the backward starts from the last stage's loss, and not from the caller's cotangents."""
        return self.name not in (CALL, BACKWARD)


class _Opening(NamedTuple):
    """What a process tells the others as a step begins."""

    key: int
    forests: Mapping[int, Forest]  # of the replicas whose batch it has
    copies: Mapping[tuple[int, int], list[Any]]  # samples of the leaves that others hold too
    tracked: Tracked
    batch: str | None  # its checksum, if there are other processes
    sampled: bool  # whether its checksum of the batch left out values
    count_first: bool
    guesses: set[str]  # the paths of sequences in its batch that were taken for fields, and are not checked yet


class Result(NamedTuple):
    value: Tree
    grads: Tree
    state: Tree
    timeline: Callable[[], Timeline] | None  # a call of its own, if the step was recorded
    key: int
    metrics: MetricAccumulator  # what `value` was made from
    tracked: Tracked  # the parameters of any process, and the batch's leaves of any in this replica
    batch_grads: list[tuple[Tensor, Tensor]]  # each of those leaves with its gradient
    replicas_share_a_batch: bool
    nonlinear: bool  # whether any stage's backward is not linear in its cotangent


def _on_this_thread() -> AbstractContextManager[Any]:
    """To wake a GPU's autograd thread for each backward would take as long as several launches."""
    return torch.autograd.set_multithreading_enabled(False)


class Runner:
    """Keeps what is the same in every step: lowered programs, resolved paths and traces."""

    def __init__(
        self,
        stages: Sequence[Stage],
        slots: Sequence[range],
        schedule: Schedule,
        world: World,
        frozen: Sequence[str],
        sharded: bool,
        jit: bool | str,
        costs: Costs | None,
    ) -> None:
        self.stages, self._engines = with_jit(stages, jit), Engines(stages)
        self._schedule, self._world, self._has_costs = schedule, world, costs is not None
        self._ranks = frozenset(member.rank for member in world.members)
        # Whether to learn the loss's counts before a backward. A user's action must see gradients at their true scale.
        self._count_first = bool(schedule.kinds)
        self.sharded = sharded and world.replicas > 1
        self.stage_ranks = ranks = [rank for rank, slot in zip(schedule.placement, slots, strict=True) for _ in slot]
        self._hooked = hooked_paths(stages, sharded=self.sharded)
        self.layout = lru_cache(8)(partial(resolve, stages, ranks, frozen))
        self._checked_batches: set[Structure] = set()
        fixed = self.stages, slots, schedule.placement, schedule.graph.kinds, world.grid, self.sharded
        self.assignment = lru_cache(8)(partial(Assignment, *fixed))
        self._programs = Programs(schedule, costs, world.members)
        counts = f"{schedule.stages} slots, {schedule.microbatches} microbatches"
        self.facts = {
            "schedule": f"{counts}, {digest((schedule.to_csv(), costs, [kind.needs for kind in schedule.kinds]))}",
            "stages": describe_stages(stages),
            "options": f"cuts={[slot.start for slot in slots[1:]]}, sharded={self.sharded}",
        }

    def parameters(self, params: Tree) -> tuple[list[Any], Structure, TreeLayout]:
        leaves, structure = flatten(params)
        check_tensors(leaves, structure)
        layout = self.layout("params", structure)
        check_named(layout, leaves, self.stages)
        return leaves, structure, layout

    def __call__(self, call: MethodCall, params: Tree, batch: Tree, state: Tree) -> Result:
        world, train, in_graph = self._world, call.has_backward, torch.is_grad_enabled()
        with world.guard(), torch.inference_mode(False), torch.no_grad(), _on_this_thread():
            leaves, structure, layout = self.parameters(params)
            check_held(layout, leaves, self._ranks, sharded=self.sharded and world.processes > 1, exactly=train)
            device = world.target or next((x.device for x in leaves if isinstance(x, Tensor)), world.device)
            kept, state_structure, state_layout = self._state(state, device)
            count = self._schedule.microbatches * len(world.own_replicas)
            batches = self.deal(batch, device)
            start = start_from(call.count, call.loss_scale)._replace(cotangents=call.cotangents)
            said, forests = self._agree(call, start, leaves, batch, batches, (layout, state_layout), device)

            key, tracked = said[0].key, self._tracked(said)
            trained = _trained(call, leaves, layout, tracked)
            timer = ActionTimer(device, call.meter) if call.name == "record" else None
            context = StepContext(None, trained, key, device, (), self._engines, timer, call.has_loss)
            batch_grads, batch_sums = self._batch_sums(batch, tracked.batch, device)
            inputs = {
                replica: Inputs(world.share_of(leaves, replica) if self.sharded else leaves, own.parts, kept, sums)
                for replica, own, sums in zip(world.own_replicas, batches, batch_sums, strict=True)
            }
            attempt = partial(self._attempt, (layout, state_layout), forests, context, inputs)
            grads = None
            if train:
                outcomes = differentiate(world, attempt, start, count_first=any(x.count_first for x in said))
                if call.has_loss:
                    self._count_first = bool(outcomes[0].counts) if self._schedule.kinds else needs_counts(outcomes[0])
            else:
                outcomes = attempt(None)
            if any(theirs.sampled for theirs in said):
                check_what_was_read(world, batches[0].parts)

            if train:
                flat = self._gradients(leaves, outcomes, scaled=start.loss_scale != 1)
                to_autograd = call.name in ("loss", BACKWARD)
                flat = after_hooks(self._hooked, layout.paths, leaves, flat, to_autograd=to_autograd)
                grads = structure.unflatten(flat)
            if train and any(theirs.tracked.batch for theirs in said):
                batch_grads = self._summed(batch_grads, outcomes[0].factor)
            changed = {index: leaf for outcome in outcomes for index, leaf in outcome.state.items()}
            held = enumerate(zip(kept, state_layout.holders, strict=True))
            new = state_structure.unflatten(
                [changed.get(index, Elsewhere() if ranks else x) for index, (x, ranks) in held]
            )
            timeline = partial(timer.timeline, world, forests.by_replica[0].parents) if timer else None
            metrics, nonlinear = outcomes[0].metrics, outcomes[0].nonlinear
            shared = world.replicas > len(world.own_replicas) and len({theirs.batch for theirs in said}) == 1
            value = metrics.result()
        if in_graph and train and (sources := _requiring_grad([*leaves, *flat_batch(batch)[0]])):
            grads = first_order(grads, list(sources.values()))
        if guesses := {path for theirs in said for path in theirs.guesses}:
            # The check makes steps fail, which would end the job if ranks could not skip their computes.
            if all(
                world.exchange(
                    self.assignment(layout, state_layout, None).can_skip_computes and not self._engines.communicate()
                )
            ):
                check_fields(lambda x: self(MethodCall("apply", 0), params, x, state), batch, count, guesses)
            self._checked_batches.add(flat_batch(batch)[1])
        return Result(value, grads, new, timeline, key, metrics, tracked, batch_grads, shared, nonlinear)

    def deal(self, batch: Tree, device: torch.device | None) -> list[Microbatches]:
        return deal(batch, self.stages, self._schedule.microbatches, device, len(self._world.own_replicas))

    def _tracked(self, said: Sequence[_Opening]) -> Tracked:
        """A leaf is differentiated on all ranks if it requires grad on one."""
        world = self._world
        ours = [x for process, x in enumerate(said) if world.grid.member(process).replica == world.replica]
        params = frozenset(place for theirs in said for place in theirs.tracked.params)
        batch = frozenset(place for theirs in ours for place in theirs.tracked.batch)
        return Tracked(params, batch, bool(params) or any(theirs.tracked.batch for theirs in said))

    def _guesses(self, batch: Tree, count: int) -> set[str]:
        guesses = set() if isinstance(batch, Microbatches) else guessed_fields(batch, count)
        return guesses if guesses and flat_batch(batch)[1] not in self._checked_batches else set()

    def _agree(
        self,
        call: MethodCall,
        start: Start,
        leaves: Sequence[Any],
        batch: Tree,
        batches: Sequence[Microbatches],
        layouts: tuple[TreeLayout, TreeLayout],
        device: torch.device,
    ) -> tuple[list[_Opening], Forests]:
        """Raise unless all processes mean the same step, and return what each brings to it."""
        world, key, (layout, state_layout) = self._world, integer_key(call.key), layouts
        facts = {"parameters": layout.description, "state": state_layout.description, "key": str(key)}
        facts |= {"count": str(start.counts), "loss_scale": str(start.loss_scale)}
        facts["element under vmap"] = call.position or "none"
        tracked = call.tracked or Tracked()
        if call.name in (CALL, "loss"):
            tracked = Tracked(frozenset(_requiring_grad(leaves)), frozenset(_requiring_grad(flatten(batch)[0])))
        sampled, copies = False, {}
        if world.processes > 1:
            sampled, copies = is_costly(batch, device), sample_copies(layout, leaves, world.replicas)
            facts["batch"] = describe_batch(batch, sampled=sampled)
        forests = [forest_of(own, by_size=self._has_costs) for own in batches]
        own = _Opening(
            key=keys.fresh_key() if key is None else key,
            forests=dict(zip(world.own_replicas, forests, strict=True)),
            copies=copies,
            tracked=tracked,
            batch=facts.get("batch"),
            sampled=sampled,
            count_first=self._count_first,
            guesses=self._guesses(batch, sum(len(own.parts) for own in batches)),
        )
        said: list[_Opening] = agree(world, call.name, self.facts | facts, own, layout.paths)
        check_copies(layout, [theirs.copies for theirs in said])
        agreed = self._programs.forests([theirs.forests for theirs in said], forward_only=call.name == "apply")
        world.commit()
        return said, agreed

    def _attempt(
        self,
        layouts: tuple[TreeLayout, TreeLayout],
        forests: Forests,
        context: StepContext,
        inputs: Mapping[int, Inputs],
        start: Start | None,
    ) -> Sequence[Outcome]:
        """Run the step on this process's ranks; only its forwards if there is no `start`."""
        programs = self._programs.get(self.assignment(*layouts, start and context.trained), forests)
        news: list[bytes] | None = []
        while True:
            self._engines.begin(news or ())
            for total in (x for own in inputs.values() for sums in own.batch_sums for x in sums.values()):
                total.zero_()
            if isinstance(context.timer, ActionTimer):
                context.timer.restart()
            with keys.borrowed(context.device) as generators:
                context = context._replace(start=start, generators=generators)
                try:
                    outcomes = self._world.run([interpret(p, context, inputs[p.me.replica]) for p in programs])
                finally:
                    torch.clear_autocast_cache()  # It holds a cast of each of this step's leaves.
            if (news := outcomes[0].again) is None:
                return outcomes
            del outcomes

    def _batch_sums(
        self, batch: Tree, places: frozenset[int], device: torch.device
    ) -> tuple[list[tuple[Tensor, Tensor]], list[BatchSums]]:
        """The leaves at `places` with zeros for their gradients, and each replica's views of those."""
        if not places:
            return [], [()] * len(self._world.own_replicas)
        like, pairs = zeros_for(batch, places, device)
        return pairs, [views_of([zeros for _, zeros in pairs], own) for own in self.deal(like, None)]

    def _summed(self, pairs: list[tuple[Tensor, Tensor]], factor: float) -> list[tuple[Tensor, Tensor]]:
        """The batch's gradients, from this rank's sums. Any rank may have read the batch."""
        world, me = self._world, self._world.members[0]
        group = world.grid.group(range(world.size), [me.replica], [me.tp_rank])
        grads = summed(world, group, [total.mul_(factor) for _, total in pairs])
        return [(leaf, grad) for (leaf, _), grad in zip(pairs, grads, strict=True)]

    def _state(self, state: Tree, device: torch.device) -> tuple[list[Any], Structure, TreeLayout]:
        check_state_given(self.stages, state)
        leaves, structure = flatten(state)
        layout = self.layout("state", structure)
        check_held(layout, leaves, self._ranks, sharded=False, exactly=False)
        return [leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure, layout

    def _gradients(self, leaves: Sequence[Any], outcomes: Sequence[Outcome], *, scaled: bool) -> list[Any]:
        """Each like its leaf. After a `scaled` backward, float16 would lose what the scale has saved."""
        by_replica: dict[int, dict[int, Tensor]] = {}
        for me, outcome in zip(self._world.members, outcomes, strict=True):
            by_replica.setdefault(me.replica, {}).update(outcome.grads)
        grads: list[Any] = [leaf if type(leaf) is Elsewhere else None for leaf in leaves]
        for index, grad in by_replica[self._world.replica].items():
            leaf = leaves[index]
            if self.sharded:
                grad = self._world.joined([shares[index] for shares in by_replica.values()], leaf)
            like = leaf if type(leaf) is Tensor else local_of(leaf)
            dtype = grad.dtype if scaled and like.dtype is torch.float16 else like.dtype
            if grad.dtype is not dtype or grad.stride() != like.stride():
                grad = torch.empty_like(like, dtype=dtype).copy_(grad)
            grads[index] = grad if like is leaf else with_local(leaf, grad)
        return grads


def with_jit(stages: Sequence[Stage], jit: bool | str) -> list[Stage]:
    """The stages, with the pipeline's setting in those that have none of their own."""
    return [replace(stage, jit=jit) if stage.jit is None else stage for stage in stages]


def _trained(call: MethodCall, leaves: Sequence[Any], layout: TreeLayout, tracked: Tracked) -> frozenset[int] | None:
    """The places that get gradients. Both passes of `pipe(...)` have the same, and so run the same kernels."""
    if not call.has_backward and not tracked.anywhere:
        return None
    places = frozenset(index for index, x in enumerate(leaves) if differentiable(data_of(x))) - layout.frozen
    return places if call.has_loss else places & tracked.params


def _requiring_grad(leaves: Sequence[Any]) -> dict[int, Tensor]:
    return {place: x for place, x in enumerate(map(data_of, leaves)) if isinstance(x, Tensor) and x.requires_grad}


def integer_key(key: Any) -> int | None:
    try:
        return None if key is None else operator.index(key)
    except TypeError:
        raise Error(f"`key` must be an integer, such as the step's number, not {key!r}.") from None
