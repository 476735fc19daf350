"""The exchange that opens a step, in which the processes check that they mean the same one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fpipe.core import keys
from fpipe.core.trees import flatten
from fpipe.errors import Error
from fpipe.pipeline.agreement import agree
from fpipe.pipeline.batches import describe_batch, is_costly
from fpipe.pipeline.calls import CALL, Arguments, MethodCall, Tracked, integer_key, requiring_grad
from fpipe.pipeline.layout import (
    check_copies,
    sample_copies,
)
from fpipe.pipeline.programs import Forests, Programs
from fpipe.pipeline.sources import SourceCheck, SourceNews
from fpipe.programs.forests import Forest
from fpipe.worlds.world import World


class Wishes(NamedTuple):
    """What one process needs of the step, and all must then do."""

    count_first: bool  # to learn the loss's counts before any backward
    guesses: set[str]  # to check the sequences at these paths of the batch, which were taken for fields


class Opened(NamedTuple):
    """What the processes have settled."""

    key: int
    forests: Forests
    wishes: Wishes
    tracked: Tracked  # the parameters of any process, and the batch's leaves of any in this replica
    tracks_a_batch: bool  # in any replica
    sampled: bool  # whether any checksum of the batch left out values
    replicas_share_a_batch: bool


class _Said(NamedTuple):
    """What a process tells the others."""

    key: int
    forests: Mapping[int, Forest]  # of the replicas whose batch it has
    copies: Mapping[tuple[int, int], list[Any]]  # samples of the leaves that others hold too
    tracked: Tracked
    batch: str | None  # its checksum, if there are other processes
    sampled: bool
    wishes: Wishes
    sources: SourceNews
    transformed: bool


def open_step(
    world: World,
    programs: Programs,
    sources: SourceCheck,
    facts: Mapping[str, str],
    call: MethodCall,
    given: Arguments,
    wishes: Wishes,
) -> Opened:
    """Raise unless all processes mean the same step. Otherwise they must run a program next."""
    key, (leaves, _, layout), start = integer_key(call.key), given.params, given.start
    facts = {**facts, "parameters": layout.description, "state": given.state.layout.description, "key": str(key)}
    facts |= {"count": str(start.counts), "loss_scale": str(start.loss_scale)}
    facts["element under vmap"] = call.position or "none"
    tracked = call.tracked or Tracked()
    if call.name in (CALL, "loss"):
        tracked = Tracked(frozenset(requiring_grad(leaves)), frozenset(requiring_grad(flatten(given.batch)[0])))
    sampled, copies = False, {}
    if world.processes > 1:
        sampled, copies = is_costly(given.batch, given.device), sample_copies(layout, leaves, world.replicas)
        facts["batch"] = describe_batch(given.batch, sampled=sampled)
    forests = dict(zip(world.own_replicas, map(programs.forest_of, given.batches), strict=True))
    key = keys.fresh_key() if key is None else key
    own = _Said(key, forests, copies, tracked, facts.get("batch"), sampled, wishes, call.sources.news, call.transformed)
    said: list[_Said] = agree(world, call.name, facts, own, layout.paths)
    _check_all_take_part(world, [theirs.transformed for theirs in said])
    check_copies(layout, [theirs.copies for theirs in said])
    sources.check(call.sources, [theirs.sources for theirs in said], layout)
    agreed = programs.forests([theirs.forests for theirs in said], forward_only=call.name == "apply")
    world.commit()
    return Opened(
        key=said[0].key,
        forests=agreed,
        wishes=Wishes(
            count_first=any(theirs.wishes.count_first for theirs in said),
            guesses={path for theirs in said for path in theirs.wishes.guesses},
        ),
        tracked=_tracked(world, said),
        tracks_a_batch=any(theirs.tracked.batch for theirs in said),
        sampled=any(theirs.sampled for theirs in said),
        replicas_share_a_batch=world.replicas > len(world.own_replicas) and len({x.batch for x in said}) == 1,
    )


def _check_all_take_part(world: World, transformed: Sequence[bool]) -> None:
    """`torch.func` runs a backward only on the way to a leaf that it differentiates by."""
    if any(transformed) and not all(transformed):
        raise Error(
            f"torch.func differentiates by no leaf of this call that {world.grid.name(transformed.index(False))} "
            "holds, so that rank would miss the backward. Add one of its leaves, if only a frozen one, or let the "
            "leaves require grad and call .backward()."
        )


def _tracked(world: World, said: Sequence[_Said]) -> Tracked:
    """A leaf is differentiated on all ranks if it requires grad on one."""
    ours = [x for process, x in enumerate(said) if world.grid.member(process).replica == world.replica]
    params = frozenset(place for theirs in said for place in theirs.tracked.params)
    batch = frozenset(place for theirs in ours for place in theirs.tracked.batch)
    return Tracked(params, batch, bool(params) or any(theirs.tracked.batch for theirs in said))
