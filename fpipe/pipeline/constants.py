"""Checks the tensors that a module's stages keep to themselves, which `shard` cannot make equal."""

from collections.abc import Sequence
from typing import Any

from fpipe.core.leaves import alike
from fpipe.core.stage import Stage, suffixes
from fpipe.errors import Error
from fpipe.worlds.world import World


def check_constants(world: World, stages: Sequence[Stage], ranks: Sequence[int], paths: Sequence[str]) -> None:
    """All processes that read one must have the same. `ranks` has each stage's rank, and `paths` are the leaves'."""
    if world.processes == 1 or not any(stage.origin for stage in stages):
        return
    (me,), leaves = world.members, {tail for path in paths for tail in suffixes(path)}
    own = {
        (name, me.tp_rank): values
        for stage, rank in zip(stages, ranks, strict=True)
        if stage.origin and rank == me.rank
        for name, values in stage.origin.samples.items()
        if stage.params.get(name) not in leaves
    }
    first: dict[tuple[str, int], list[Any]] = {}
    for theirs in world.exchange(own, "the check of a module's constants"):
        for key, values in theirs.items():
            if not alike(first.setdefault(key, values), values):
                raise Error(
                    f"The module's tensor {key[0]!r} differs between processes, and is not a leaf of the tree. Make it "
                    "a persistent buffer and shard split.params, or seed all processes alike before you build it."
                )
