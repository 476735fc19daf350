"""Which leaves each stage reads, and so which ranks hold them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from fpipe.core import dtensors
from fpipe.core.combining import Rules
from fpipe.core.leaves import LAST_BITS, Elsewhere, Shard, address_of, alike, data_of, differentiable, sample
from fpipe.core.paths import frozen_places, select_for
from fpipe.core.stage import Stage
from fpipe.core.trees import Structure, flatten
from fpipe.errors import Error, nearest
from fpipe.pipeline.agreement import digest
from fpipe.runtime.layout import TreeLayout

_PLACED = Elsewhere, Shard, Tensor


def resolve(
    stages: Sequence[Stage], ranks: Sequence[int], frozen: Sequence[str], field: str, structure: Structure
) -> TreeLayout:
    """`ranks` has each stage's rank, and `field` is "params" or "state"."""
    paths = tuple(structure.paths())
    if len(set(paths)) < len(paths):
        doubled = next(path for index, path in enumerate(paths) if path in paths[:index])
        raise Error(f"Two leaves have the dotted path {doubled!r}. Rename one.")
    selections = tuple(select_for(stages, field, structure))
    readers: list[list[int]] = [[] for _ in paths]
    for number, selection in enumerate(selections):
        for index in selection.used:
            readers[index].append(number)
    if field == "state" and (shared := [index for index, numbers in enumerate(readers) if len(numbers) > 1]):
        raise Error(
            f"Stages {readers[shared[0]]} all name the state {paths[shared[0]]!r}. A later stage's update cannot reach "
            "an earlier stage's next microbatch in a pipeline: give each its own state, or make them one stage."
        )
    fixed = frozen_places(stages, frozen, structure) if field == "params" else frozenset()
    holders = tuple(tuple(sorted({ranks[number] for number in numbers})) for numbers in readers)
    unnamed = tuple(index for index, numbers in enumerate(readers) if not numbers)
    description = f"{len(paths)} leaves, {len(fixed)} frozen, {digest((paths, sorted(fixed)))}"
    rules = Rules.of(stages, selections, paths) if field == "state" else Rules((), ())
    return TreeLayout(paths, selections, holders, unnamed, fixed, description, rules, readers)


def check_tensors(leaves: Sequence[Any], structure: Structure) -> None:
    for index, leaf in enumerate(leaves):
        if type(leaf) is not Tensor and isinstance(leaf, (Module, Iterator)):
            raise Error(
                f"The parameters have a {type(leaf).__name__} at {structure.paths()[index] or 'the top'!r}, and must "
                "be a tree of tensors. Pass dict(module.named_parameters()), or use fp.from_module."
            )


def check_named(layout: TreeLayout, leaves: Sequence[Any], stages: Sequence[Stage]) -> None:
    """A parameter that no stage names would never be trained."""
    if orphans := [layout.paths[index] for index in layout.unnamed if isinstance(leaves[index], _PLACED)]:
        named = [path for stage in stages for path in flatten(stage.params)[0] if path]
        listed = ", ".join(map(repr, orphans[:8])) + f" and {len(orphans) - 8} more" * (len(orphans) > 8)
        raise Error(f"No stage names the parameter {listed}. Name it or remove it.{nearest(orphans[0], named)}")


def check_state_given(stages: Sequence[Stage], state: Any) -> None:
    if state is None and (stateful := [number for number, stage in enumerate(stages) if stage.state is not None]):
        raise Error(f"Stage {stateful[0]} has state. Pass state=..., and go on with the state that comes back.")


def check_distinct(layout: TreeLayout, leaves: Sequence[Any]) -> None:
    """Two paths are two leaves. On two ranks, they would not stay tied. Frozen ones stay equal anyway."""
    places: dict[Any, int] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.numel() and all(leaf.stride()) and differentiable(leaf):
            address = address_of(leaf)
            first = places.setdefault((address, leaf.numel()) if address else id(leaf), index)
            if first != index and not layout.frozen.issuperset((first, index)):
                raise Error(
                    f"The parameters {layout.paths[first]!r} and {layout.paths[index]!r} are one tensor. To tie them, "
                    "keep one path and name it in both stages. Otherwise clone one."
                )


def sample_copies(layout: TreeLayout, leaves: Sequence[Any], replicas: int) -> dict[tuple[int, int], list[Any]]:
    """Samples of this rank's leaves that other processes hold too: the largest for each set of holders."""
    largest: dict[tuple[int, ...], int] = {}
    for index, (holders, leaf) in enumerate(zip(layout.holders, leaves, strict=True)):
        copied = len(holders) > 1 or (replicas > 1 and type(leaf) is not Shard)
        if (
            not copied
            or index in layout.frozen
            or not differentiable(data := data_of(leaf))
            or dtensors.is_dtensor(data)
        ):
            continue
        if data.numel() > data_of(leaves[largest.setdefault(holders, index)]).numel():
            largest[holders] = index
    picked = {index: leaves[index] for index in largest.values()}
    return {
        (index, x.extent.start if type(x) is Shard else 0): sample(data_of(x))
        for index, x in picked.items()
        if data_of(x).numel()
    }


def check_copies(layout: TreeLayout, samples: Iterable[Mapping[tuple[int, int], list[Any]]]) -> None:
    first: dict[tuple[int, int], list[Any]] = {}
    for theirs in samples:
        for place, values in theirs.items():
            if not alike(first.setdefault(place, values), values, LAST_BITS):
                raise Error(
                    f"The copies of the parameter {layout.paths[place[0]]!r} differ between processes. Start from "
                    "pipe.shard(params), and update all copies alike: clip by pipe.global_norm, not by a rank's own."
                )


def check_held(
    layout: TreeLayout, leaves: Sequence[Any], ranks: frozenset[int], *, sharded: bool, exactly: bool
) -> None:
    """The tree must have the leaves of `ranks`, as shards if `sharded`, and, if `exactly`, no others."""
    for path, holders, leaf in zip(layout.paths, layout.holders, leaves, strict=True):
        if not holders or not isinstance(leaf, _PLACED):
            continue
        if ranks.isdisjoint(holders):
            fault = exactly and type(leaf) is not Elsewhere and f"is here, and belongs on rank {holders[0]}"
        elif type(leaf) is Elsewhere:
            fault = "is missing from this rank, which needs it"
        elif (type(leaf) is Shard) != sharded:
            fault = "must be a shard" if sharded else "must be whole, and is a shard"
        else:
            fault = isinstance(leaf, Tensor) and leaf.is_meta and "is on the meta device, and has no values"
        if fault:
            raise Error(f"The leaf {path!r} {fault}. Pass what this pipeline's shard(), init() or load() returned.")
