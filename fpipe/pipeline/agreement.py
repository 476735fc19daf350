"""The exchange that opens every collective call, in which ranks make sure that they mean the same thing."""

import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.stages import dtensors
from fpipe.stages.microbatches import flat_batch
from fpipe.stages.packets import PLAIN
from fpipe.stages.stage import Stage
from fpipe.stages.trees import Tree
from fpipe.worlds.world import World

_BLOCK = 1024  # bytes
_ADVICE = {
    "batch": " All ranks of a replica must pass the same batch: seed the shuffle, and pick data by world.replica.",
}


def agree(world: World, call: str, facts: Mapping[str, str], extra: Any = None, paths: Sequence[str] = ()) -> list[Any]:
    """Raise on every rank unless all have the same facts. Returns each process's `extra`.

    The fact "batch" is compared only within a replica. `paths` are those of the call's tree, to say where it differs.
    """
    said = world.exchange((facts, extra), call)
    faults: dict[str, str] = {}
    for process, (theirs, _) in enumerate(said):
        if theirs == said[0][0] and world.replicas == 1:
            continue
        head = world.grid.process(0, world.grid.member(process).replica, 0)
        for name, value in theirs.items():
            other = head if name == "batch" else 0
            if (expected := said[other][0].get(name)) != value:
                found = f"{world.grid.name(other)} has {expected}, and {world.grid.name(process)} has {value}"
                faults.setdefault(name, f"The ranks disagree on the {name}: {found}.{_ADVICE.get(name, '')}")
    if faults:
        trees = [set(theirs) for theirs in world.exchange(paths, call)]
        if odd := sorted(set.union(*trees) - set.intersection(*trees)):
            faults["paths"] = f"Only some ranks have {odd[0]!r}. All need the same paths; a leaf may be fp.Elsewhere()."
        raise Error("\n".join(faults.values()))
    return [extra for _, extra in said]


def digest(value: Any) -> str:
    return f"checksum {zlib.crc32(repr(value).encode()):08x}"


def describe_stages(stages: Sequence[Stage]) -> str:
    def identity(stage: Stage) -> tuple[Any, ...]:
        fn, bound = stage.fn, []
        while isinstance(fn, partial):  # integers and strings may rightly name a rank or a device
            bound += [value for value in (*fn.args, *fn.keywords.values()) if isinstance(value, bool | float)]
            fn = fn.func
        code = getattr(fn, "__code__", None)
        source = code and (code.co_firstlineno, code.co_names)
        return stage.name, source, bound, stage.params, stage.state, stage.combine

    return f"{len(stages)} stages, {digest(list(map(identity, stages)))}"


def describe_batch(batch: Tree) -> str:
    """A checksum of every value in the batch. Tensors on a device cost one transfer between them."""
    leaves, _ = flat_batch(batch)
    folded = [_folded(leaf) for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]
    remote = [part for part in folded if not part.is_cpu]
    fetched = iter(torch.cat(remote).cpu().split([len(part) for part in remote]) if remote else ())
    checksum = 0
    for part in folded:
        checksum = zlib.crc32((part if part.is_cpu else next(fetched)).numpy().data, checksum)
    shapes = [tuple(leaf.shape) for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]
    plain = [leaf for leaf in leaves if isinstance(leaf, (*PLAIN, list, tuple)) and not isinstance(leaf, torch.device)]
    return f"shapes {str(shapes[:3])[1:-1]}{', ...' * (len(shapes) > 3)}, {digest((checksum, shapes, plain))}"


def _folded(leaf: Any) -> Tensor:
    """A leaf's bytes or, if it has many, the sums along both sides of a matrix of them, which reordering changes."""
    if isinstance(leaf, np.ndarray):
        return torch.tensor([0 if leaf.dtype == object else zlib.crc32(leaf.tobytes())], device="cpu").view(torch.uint8)
    if dtensors.is_dtensor(leaf) or leaf.layout is not torch.strided or not leaf.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    flat = leaf.detach().resolve_conj().resolve_neg().reshape(-1)
    data: Tensor = (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )
    if len(data) < 64 * _BLOCK:
        return data
    whole = len(data) // _BLOCK * _BLOCK
    blocks = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _BLOCK // 8)
    return torch.cat([blocks.sum(0).view(torch.uint8), blocks.sum(1).view(torch.uint8), data[whole:]])
