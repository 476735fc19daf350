"""Takes a step from the caller's trees to the ranks of a world, and back."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fpipe.core import keys
from fpipe.core.cutting import guessed_fields
from fpipe.core.hooks import after_hooks, hooked_paths
from fpipe.core.leaves import FROZEN, Elsewhere, data_of, differentiable, local_of, mark, with_local
from fpipe.core.microbatches import Microbatches, deal, flat_batch
from fpipe.core.stage import Stage
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.pipeline.agreement import describe_stages, digest
from fpipe.pipeline.batches import check_what_was_read
from fpipe.pipeline.calls import BACKWARD, Arguments, FlatTree, MethodCall, Result, Tracked, requiring_grad
from fpipe.pipeline.counting import differentiate, needs_counts, start_from
from fpipe.pipeline.differentiable import first_order
from fpipe.pipeline.fields import check_fields
from fpipe.pipeline.gradients import summed, views_of, zeros_for
from fpipe.pipeline.layout import (
    check_held,
    check_named,
    check_state_given,
    check_tensors,
    resolve,
)
from fpipe.pipeline.opening import Opened, Wishes, open_step
from fpipe.pipeline.programs import Forests, Programs
from fpipe.pipeline.recording import ActionTimer
from fpipe.pipeline.sources import SourceCheck
from fpipe.pipeline.underived import Underived
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs
from fpipe.runtime.engines import Engines
from fpipe.runtime.layout import TreeLayout
from fpipe.runtime.loop import Outcome, interpret
from fpipe.runtime.program import Assignment
from fpipe.runtime.seeds import Start
from fpipe.runtime.step import Inputs, StepContext
from fpipe.vjp.batches import BatchSums
from fpipe.worlds.world import World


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
        self._schedule, self._world = schedule, world
        self._ranks = frozenset(member.rank for member in world.members)
        # Whether to learn the loss's counts before a backward. A user's action must see gradients at their true scale.
        self._count_first = bool(schedule.kinds)
        self.sharded = sharded and world.replicas > 1
        self.stage_ranks = ranks = [rank for rank, slot in zip(schedule.placement, slots, strict=True) for _ in slot]
        self._hooked = hooked_paths(stages, sharded=self.sharded)
        self.layout = lru_cache(8)(partial(resolve, stages, ranks, frozen))
        self.latest_paths: Sequence[str] | None = None  # of the latest step's parameters, or the first `shard`'s
        self._checked_batches: set[Structure] = set()
        fixed = self.stages, slots, schedule.placement, schedule.graph.kinds, world.grid, self.sharded
        self.assignment = lru_cache(8)(partial(Assignment, *fixed))
        self._programs = Programs(schedule, costs, world.members)
        self.sources, self.underived = SourceCheck(world), Underived()
        counts = f"{schedule.stages} slots, {schedule.microbatches} microbatches"
        self.facts = {
            "schedule": f"{counts}, {digest((schedule.to_csv(), costs, [kind.needs for kind in schedule.kinds]))}",
            "stages": describe_stages(stages),
            "options": f"cuts={[slot.start for slot in slots[1:]]}, sharded={self.sharded}",
        }

    def parameters(self, params: Tree) -> FlatTree:
        leaves, structure = flatten(params)
        check_tensors(leaves, structure)
        layout = self.layout("params", structure)
        check_named(layout, leaves, self.stages)
        return FlatTree(leaves, structure, layout)

    def __call__(self, call: MethodCall, params: Tree, batch: Tree, state: Tree) -> Result:
        with self._world.guard(), torch.inference_mode(False), torch.no_grad(), _on_this_thread():
            given = self._arguments(call, params, batch, state)
            if call.name != "apply":
                self.underived.note_training(given.params.leaves)
            if call.name not in ("apply", "record", BACKWARD):
                _mark_frozen(given.params)
            wishes = Wishes(self._count_first, self._guesses(given))
            opened = open_step(self._world, self._programs, self.sources, self.facts, call, given, wishes)
            self.latest_paths = given.params.layout.paths
            result = self._run(call, given, opened)
        if opened.wishes.guesses:
            self._check_guesses(given, opened.wishes.guesses, params, state)
        if torch.is_grad_enabled() and call.has_backward:
            sources = requiring_grad([*given.params.leaves, *flat_batch(batch)[0]])
            if sources:
                return result._replace(grads=first_order(result.grads, list(sources.values())))
        return result

    def deal(self, batch: Tree, device: torch.device | None) -> list[Microbatches]:
        return deal(batch, self.stages, self._schedule.microbatches, device, len(self._world.own_replicas))

    def _arguments(self, call: MethodCall, params: Tree, batch: Tree, state: Tree) -> Arguments:
        world, flat = self._world, self.parameters(params)
        sharded = self.sharded and world.processes > 1
        check_held(flat.layout, flat.leaves, self._ranks, sharded=sharded, exactly=call.has_backward)
        device = world.target or next((x.device for x in flat.leaves if isinstance(x, Tensor)), world.device)
        kept, batches = self._state(state, device), self.deal(batch, device)
        start = start_from(call.count, call.loss_scale)._replace(cotangents=call.cotangents)
        return Arguments(flat, kept, batch, batches, start, device)

    def _run(self, call: MethodCall, given: Arguments, opened: Opened) -> Result:
        world, (leaves, _, layout), device = self._world, given.params, given.device
        trained = _trained(call, leaves, layout, opened.tracked)
        timer = ActionTimer(device, call.meter) if call.name == "record" else None
        context = StepContext(None, trained, opened.key, device, (), self._engines, timer, call.has_loss)
        batch_grads, batch_sums = self._batch_sums(given.batch, opened.tracked.batch, device)
        inputs = {
            replica: Inputs(
                world.share_of(leaves, replica) if self.sharded else leaves, own.parts, given.state.leaves, sums
            )
            for replica, own, sums in zip(world.own_replicas, given.batches, batch_sums, strict=True)
        }
        attempt = partial(self._attempt, (layout, given.state.layout), opened.forests, context, inputs)
        if call.has_backward:
            totals = [total for _, total in batch_grads]
            outcomes = differentiate(world, attempt, given.start, totals, count_first=opened.wishes.count_first)
        else:
            outcomes = attempt(None)
        first = outcomes[0]
        if call.has_backward and call.has_loss:
            self._count_first = bool(first.counts) if self._schedule.kinds else needs_counts(first)
        if opened.sampled:
            check_what_was_read(world, given.batches[0].parts)
        grads = self._gradients(call, given, outcomes) if call.has_backward else None
        if call.has_backward and opened.tracks_a_batch:
            batch_grads = self._summed(batch_grads, first.factor)
        return Result(
            value=first.metrics.result(),
            grads=grads,
            state=_new_state(given.state, outcomes),
            timeline=partial(timer.timeline, world, opened.forests.by_replica[0].parents) if timer else None,
            key=opened.key,
            metrics=first.metrics,
            tracked=opened.tracked,
            batch_grads=batch_grads,
            replicas_share_a_batch=opened.replicas_share_a_batch,
            nonlinear=first.nonlinear,
        )

    def _guesses(self, given: Arguments) -> set[str]:
        if isinstance(given.batch, Microbatches):
            return set()
        guesses = guessed_fields(given.batch, sum(len(own.parts) for own in given.batches))
        return guesses if guesses and flat_batch(given.batch)[1] not in self._checked_batches else set()

    def _check_guesses(self, given: Arguments, guesses: set[str], params: Tree, state: Tree) -> None:
        """The check makes steps fail, which would end the job if ranks could not skip their computes."""
        assignment = self.assignment(given.params.layout, given.state.layout, None)
        if all(self._world.exchange(assignment.can_skip_computes and not self._engines.communicate())):
            count = self._schedule.microbatches * len(self._world.own_replicas)
            check_fields(lambda batch: self(MethodCall("apply", 0), params, batch, state), given.batch, count, guesses)
        self._checked_batches.add(flat_batch(given.batch)[1])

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
        news: list[bytes] | None = None
        while True:
            self._engines.begin(news)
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

    def _state(self, state: Tree, device: torch.device) -> FlatTree:
        check_state_given(self.stages, state)
        leaves, structure = flatten(state)
        layout = self.layout("state", structure)
        check_held(layout, leaves, self._ranks, sharded=False, exactly=False)
        return FlatTree([leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure, layout)

    def _gradients(self, call: MethodCall, given: Arguments, outcomes: Sequence[Outcome]) -> Tree:
        """Each like its leaf. After a scaled backward, float16 would lose what the scale has saved."""
        (leaves, structure, layout), scaled = given.params, given.start.loss_scale != 1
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
        to_autograd = call.name in ("loss", BACKWARD)
        return structure.unflatten(after_hooks(self._hooked, layout.paths, leaves, grads, to_autograd=to_autograd))


def with_jit(stages: Sequence[Stage], jit: bool | str) -> list[Stage]:
    """The stages, with the pipeline's setting in those that have none of their own."""
    return [replace(stage, jit=jit) if stage.jit is None else stage for stage in stages]


def _mark_frozen(params: FlatTree) -> None:
    """A sum of gradients that starts from `zeros_like(params)` has zeros for these leaves, which must not decay."""
    for place, leaf in enumerate(params.leaves):
        mark(leaf, FROZEN, place in params.layout.frozen)


def _new_state(given: FlatTree, outcomes: Sequence[Outcome]) -> Tree:
    """What this process's stages have returned. A leaf that no stage names stays as it was."""
    changed = {index: leaf for outcome in outcomes for index, leaf in outcome.state.items()}
    held = enumerate(zip(given.leaves, given.layout.holders, strict=True))
    return given.structure.unflatten([changed.get(index, Elsewhere() if ranks else x) for index, (x, ranks) in held])


def _trained(call: MethodCall, leaves: Sequence[Any], layout: TreeLayout, tracked: Tracked) -> frozenset[int] | None:
    """The places that get gradients. Both passes of `pipe(...)` have the same, and so run the same kernels."""
    if not call.has_backward and not tracked.anywhere:
        return None
    places = frozenset(index for index, x in enumerate(leaves) if differentiable(data_of(x))) - layout.frozen
    return places if call.has_loss else places & tracked.params
