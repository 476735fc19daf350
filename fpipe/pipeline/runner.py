"""Takes a step from the caller's trees to the ranks of a world, and back."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import keys
from fpipe.core.cutting import guessed_fields
from fpipe.core.hooks import after_hooks, hooked_paths
from fpipe.core.leaves import Elsewhere, Shard, data_of, differentiable, local_of, with_local
from fpipe.core.microbatches import Microbatches, cut, flat_batch
from fpipe.core.stage import Stage
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline.agreement import agree, describe_stages, digest
from fpipe.pipeline.batches import check_what_was_read, describe_batch, is_costly
from fpipe.pipeline.counting import differentiate, needs_counts, start_from
from fpipe.pipeline.fields import check_fields
from fpipe.pipeline.layout import check_copies, check_held, check_named, check_tensors, resolve, sample_copies
from fpipe.pipeline.recording import ActionTimer
from fpipe.programs.lower import lower
from fpipe.programs.schedule import Schedule
from fpipe.programs.simulate import Costs
from fpipe.runtime.engines import Engines
from fpipe.runtime.layout import TreeLayout
from fpipe.runtime.loop import Outcome, interpret
from fpipe.runtime.program import Assignment, Program
from fpipe.runtime.seeds import Start
from fpipe.runtime.step import Inputs, StepContext
from fpipe.runtime.weights import shard_of
from fpipe.schedules.steer import steer
from fpipe.worlds.world import World

_MOST_PROGRAMS = 8  # kept for different trees


class MethodCall(NamedTuple):
    """A method of the pipeline, and its options."""

    name: str
    key: int | None
    count: Any = None
    loss_scale: Any = 1.0
    flag: bool = False


class _Opening(NamedTuple):
    """What a process tells the others as a step begins."""

    key: int
    sizes: Sequence[int]  # of its microbatches
    copies: Mapping[tuple[int, int], list[Any]]  # samples of the leaves that others hold too
    flag: bool
    sampled: bool  # whether its checksum of the batch left out values
    count_first: bool
    guesses: set[str]  # the paths of sequences in its batch that were taken for fields, and are not checked yet


class _Signature(NamedTuple):
    """What the programs of a step depend on."""

    params: Structure
    state: Structure
    trained: frozenset[int] | None  # None if there is no backward


class Result(NamedTuple):
    value: Tree
    grads: Tree
    state: Tree
    recorder: ActionTimer | None
    flagged: bool  # whether any process passed `flag`
    nonlinear: bool  # whether any stage's backward is not linear in its cotangent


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
        self._stages, self._engines = with_jit(stages, jit), Engines()
        self._slots, self._schedule, self._world, self._costs = slots, schedule, world, costs
        self._stateful = [number for number, stage in enumerate(stages) if stage.state is not None]
        self._ranks = frozenset(member.rank for member in world.members)
        self._alone = world.processes == 1  # then this process runs every rank of every replica
        # Whether to learn the loss's counts before a backward. A user's action must see gradients at their true scale.
        self._count_first = bool(schedule.kinds)
        self.sharded = sharded and world.replicas > 1
        self.stage_ranks = ranks = [rank for rank, slot in zip(schedule.placement, slots, strict=True) for _ in slot]
        self._hooked = hooked_paths(stages, sharded=self.sharded)
        self.layout = lru_cache(8)(partial(resolve, stages, ranks, frozen))
        self._checked_batches: set[Structure] = set()
        self._programs: dict[_Signature, list[Program]] = {}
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
        check_named(layout, leaves, self._stages)
        return leaves, structure, layout

    def __call__(self, call: MethodCall, params: Tree, batch: Tree, state: Tree) -> Result:
        world, train = self._world, call.name != "apply"
        with world.guard(), torch.inference_mode(False), torch.no_grad():
            leaves, structure, layout = self.parameters(params)
            check_held(layout, leaves, self._ranks, sharded=self.sharded and not self._alone, exactly=train)
            device = world.target or next((x.device for x in leaves if isinstance(x, Tensor)), world.device)
            kept, state_structure, state_layout = self._state(state, device)
            microbatches = cut(batch, self._schedule.microbatches, device, world.replicas if self._alone else 1)
            inputs, start = Inputs(leaves, microbatches, kept), start_from(call.count, call.loss_scale)
            said = self._agree(call, start, inputs, batch, (layout, state_layout), device)

            trained = frozenset(index for index, x in enumerate(leaves) if differentiable(data_of(x))) - layout.frozen
            recorder = ActionTimer(device) if call.name == "record" else None
            context = StepContext(None, trained if train else None, said[0].key, device, (), self._engines, recorder)
            sizes = [size for theirs in said for size in theirs.sizes]
            attempt = partial(self._attempt, _Signature(structure, state_structure, trained), sizes, context, inputs)
            outcomes: Sequence[Outcome]
            if train:
                outcomes = differentiate(world, attempt, start, count_first=any(x.count_first for x in said))
                self._count_first = bool(outcomes[0].counts) if self._schedule.kinds else needs_counts(outcomes[0])
            else:
                outcomes = attempt(None)
            if any(theirs.sampled for theirs in said):
                check_what_was_read(world, microbatches)

            grads = None
            if train:
                flat = self._gradients(leaves, outcomes, scaled=start.loss_scale != 1)
                flat = after_hooks(self._hooked, layout.paths, leaves, flat, to_autograd=call.name == "loss")
                grads = structure.unflatten(flat)
            changed = {index: leaf for outcome in outcomes for index, leaf in outcome.state.items()}
            held = enumerate(zip(kept, state_layout.holders, strict=True))
            new = state_structure.unflatten(
                [changed.get(index, Elsewhere() if ranks else x) for index, (x, ranks) in held]
            )
            flagged = any(theirs.flag for theirs in said)
            result = Result(outcomes[0].metrics.result(), grads, new, recorder, flagged, outcomes[0].nonlinear)
        if guesses := {path for theirs in said for path in theirs.guesses}:
            check_fields(lambda x: self(MethodCall("apply", 0), params, x, state), batch, len(microbatches), guesses)
            self._checked_batches.add(flat_batch(batch)[1])
        return result

    def _guesses(self, batch: Tree, count: int) -> set[str]:
        guesses = set() if isinstance(batch, Microbatches) else guessed_fields(batch, count)
        return guesses if guesses and flat_batch(batch)[1] not in self._checked_batches else set()

    def _agree(
        self,
        call: MethodCall,
        start: Start,
        inputs: Inputs,
        batch: Tree,
        layouts: tuple[TreeLayout, TreeLayout],
        device: torch.device,
    ) -> list[_Opening]:
        """Raise unless all processes mean the same step, and return what each brings to it."""
        key, (layout, state_layout) = _integer(call.key), layouts
        facts = {"parameters": layout.description, "state": state_layout.description, "key": str(key)}
        facts |= {"count": str(start.counts), "loss_scale": str(start.loss_scale)}
        sampled = not self._alone and is_costly(batch, device)
        if not self._alone:
            facts["batch"] = describe_batch(batch, sampled=sampled)
        own = _Opening(
            key=keys.fresh_key() if key is None else key,
            sizes=list(map(size_of, inputs.microbatches)) if self._costs else [],
            copies={} if self._alone else sample_copies(layout, inputs.params, self._world.replicas),
            flag=call.flag,
            sampled=sampled,
            count_first=self._count_first,
            guesses=self._guesses(batch, len(inputs.microbatches)),
        )
        said: list[_Opening] = agree(self._world, call.name, self.facts | facts, own, layout.paths)
        check_copies(layout, [theirs.copies for theirs in said])
        self._world.commit()
        return said

    def _attempt(
        self, signature: _Signature, sizes: Sequence[int], context: StepContext, inputs: Inputs, start: Start | None
    ) -> Sequence[Outcome]:
        """Run the step on this process's ranks; only its forwards if there is no `start`."""
        programs = self._programs_for(signature if start else signature._replace(trained=None), sizes)
        while (outcomes := self._run(programs, context._replace(start=start), inputs))[0].again:
            del outcomes
        return outcomes

    def _run(self, programs: Sequence[Program], context: StepContext, inputs: Inputs) -> Sequence[Outcome]:
        if isinstance(context.timer, ActionTimer):
            context.timer.restart()
        with keys.borrowed(context.device) as generators:
            context = context._replace(generators=generators)
            try:
                return self._world.run([interpret(p, context, self._share_of(inputs, p.me.replica)) for p in programs])
            finally:
                torch.clear_autocast_cache()  # It holds a cast of each of this step's leaves.

    def _programs_for(self, signature: _Signature, sizes: Sequence[int]) -> list[Program]:
        """One for each of this process's ranks. Microbatches of different sizes steer the order, if there are costs."""
        count = self._schedule.microbatches
        totals = tuple(sum(sizes[microbatch::count]) for microbatch in range(count))
        if self._costs is not None and signature.trained is not None and len(set(totals)) > 1:
            return self._lowered(
                signature, *steer(self._schedule, self._costs, totals, keep_order=bool(self._stateful))
            )
        if signature not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self._programs.clear()
            self._programs[signature] = self._lowered(signature, self._schedule, None)
        return self._programs[signature]

    def _lowered(self, signature: _Signature, schedule: Schedule, scale: Sequence[float] | None) -> list[Program]:
        forward_only = signature.trained is None
        # REDUCE_GRAD also marks where a slot's sums are finished, so a single replica has it too.
        rows = lower(
            schedule, costs=self._costs, scale=scale, forward_only=forward_only, replicated=True, sharded=self.sharded
        )
        assignment = Assignment(
            stages=self._stages,
            slots=self._slots,
            placement=schedule.placement,
            kinds=schedule.graph.kinds,
            grid=self._world.grid,
            sharded=self.sharded,
            params=self.layout("params", signature.params),
            state=self.layout("state", signature.state),
            trained=signature.trained or frozenset(),
        )
        return [Program(assignment, me, rows[me.rank]) for me in self._world.members]

    def _state(self, state: Tree, device: torch.device) -> tuple[list[Any], Structure, TreeLayout]:
        if self._stateful and state is None:
            raise Error(
                f"Stage {self._stateful[0]} has state. Pass state=..., and go on with the state that comes back."
            )
        leaves, structure = flatten(state)
        layout = self.layout("state", structure)
        check_held(layout, leaves, self._ranks, sharded=False, exactly=False)
        return [leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure, layout

    def _share_of(self, inputs: Inputs, replica: int) -> Inputs:
        """What a process of this replica would have been given."""
        if not self._alone:
            return inputs
        leaves, count = inputs.params, self._schedule.microbatches
        if self.sharded:
            leaves = [shard_of(x, replica, self._world.replicas) if isinstance(x, Tensor) else x for x in leaves]
        return Inputs(leaves, inputs.microbatches[replica * count : (replica + 1) * count], inputs.state)

    def _gradients(self, leaves: Sequence[Any], outcomes: Sequence[Outcome], *, scaled: bool) -> list[Any]:
        """Each like its leaf. After a `scaled` backward, float16 would lose what the scale has saved."""
        by_replica: dict[int, dict[int, Tensor]] = {}
        for me, outcome in zip(self._world.members, outcomes, strict=True):
            by_replica.setdefault(me.replica, {}).update(outcome.grads)
        grads: list[Any] = [leaf if type(leaf) is Elsewhere else None for leaf in leaves]
        for index, grad in by_replica[self._world.replica].items():
            leaf = leaves[index]
            if self.sharded and type(leaf) is not Shard:
                grad = torch.cat([parts[index] for parts in by_replica.values()]).view(leaf.shape)
            like = leaf if type(leaf) is Tensor else local_of(leaf)
            dtype = grad.dtype if scaled and like.dtype is torch.float16 else like.dtype
            if grad.dtype is not dtype or grad.stride() != like.stride():
                grad = torch.empty_like(like, dtype=dtype).copy_(grad)
            grads[index] = grad if like is leaf else with_local(leaf, grad)
        return grads


def with_jit(stages: Sequence[Stage], jit: bool | str) -> list[Stage]:
    """The stages, with the pipeline's setting in those that have none of their own."""
    return [replace(stage, jit=jit) if stage.jit is None else stage for stage in stages]


def _integer(key: Any) -> int | None:
    try:
        return None if key is None else operator.index(key)
    except TypeError:
        raise Error(f"`key` must be an integer, such as the step's number, not {key!r}.") from None


def size_of(microbatch: Tree) -> int:
    return max((leaf.numel() for leaf in flatten(microbatch)[0] if isinstance(leaf, Tensor)), default=1)
