"""The bytes that no stage has to run for: those of leaves, gradient sums and optimizer state, and of the device."""

import os
import socket
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import dtensors
from fpipe.core.leaves import wide
from fpipe.core.microbatches import Microbatches
from fpipe.core.pending import Pending
from fpipe.core.stage import suffixes
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.optim import Optimizer
from fpipe.optim.adapter import Adapter
from fpipe.planner.hardware import Hardware
from fpipe.planner.measure import MeasuredModel
from fpipe.runtime.collectives import ALONE_BYTES
from fpipe.schedules.profiles import Leaves, total
from fpipe.worlds.world import World

_USABLE = 0.9  # of a device. The rest is for the allocator's gaps, and for the libraries' own buffers.
_CGROUP_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # by controller: versions 2 and 1


class _UpdateSizes(NamedTuple):
    """How an optimizer's update uses memory."""

    copies: bool = False  # what it writes, since nothing is donated
    writes_gradients: bool = False
    has_temporaries: bool = False  # as large as the gradients, since it is not one fused kernel

    def bytes(self, size: int, widened: int, slots: int) -> int:
        """What it holds for a leaf of this size, with the gradient, and without the given leaf and slots."""
        own_gradient = size < widened or (self.copies and self.writes_gradients)
        return size + (size + slots) * self.copies + widened * (own_gradient + self.has_temporaries)


def sizes_of_leaves(model: MeasuredModel, params: Tree, optimizer: Optimizer | None) -> list[Leaves]:
    """The parameters and the state, grouped by the stages that read them."""
    kept, update = _optimizer_needs(model, params, optimizer) if optimizer is not None else ({}, _UpdateSizes())
    groups: dict[tuple[int, ...], list[Leaves]] = defaultdict(list)
    for index, (leaf, readers) in enumerate(zip(model.leaves, model.layout.readers, strict=True)):
        size = sums = added = casts = slots = last = 0
        if isinstance(leaf, Tensor):
            size = _size(leaf)
        if model.trains(index):
            sums, slots = size // leaf.itemsize * wide(leaf.dtype).itemsize, kept.get(model.layout.paths[index], 0)
            last = size * (optimizer is not None)
            # A 16-bit gradient is returned beside its sum. The update then has the room of the sum and of `last`.
            added = max(size * (size < sums), update.bytes(size, sums, slots) - sums - last)
            casts = size // 2 * (leaf.dtype is torch.float32 and torch.is_autocast_enabled(model.device.type))
        groups[tuple(readers)].append(Leaves((), size, sums, slots, added, casts, sums * (sums < ALONE_BYTES), last))
    for leaf, readers in zip(model.state, model.state_layout.readers, strict=True):
        if isinstance(leaf, Tensor):  # A step has the state as it was given, as it is, and as a stage changes it.
            groups[tuple(readers)].append(Leaves((), parameters=_size(leaf), copies=2 * _size(leaf)))
    return [total(leaves)._replace(readers=readers) for readers, leaves in groups.items() if readers]


def _optimizer_needs(model: MeasuredModel, params: Tree, optimizer: Optimizer) -> tuple[dict[str, int], _UpdateSizes]:
    """The bytes that the optimizer keeps for each leaf, by its path, and how it updates."""
    if not isinstance(optimizer, Optimizer):
        raise Error(f"`optimizer` must be one of fp.optim, such as fp.optim.adamw(1e-3), or None, not {optimizer!r}.")
    shapes = [
        (torch.empty_like(dtensors.local(leaf), device="meta") if model.trains(index) else None)
        for index, leaf in enumerate(model.leaves)
    ]
    trained = flatten(params)[1].unflatten(shapes)
    leaves, structure = flatten(optimizer.init(trained))
    sizes = dict.fromkeys(model.layout.paths, 0)
    for path, leaf in zip(structure.paths(), leaves, strict=True):
        if isinstance(leaf, Tensor):
            sizes[next((end for end in suffixes(path)[1:] if end in sizes), model.layout.paths[0])] += leaf.nbytes
    if not isinstance(adapter := getattr(optimizer.update, "__self__", None), Adapter):
        return sizes, _UpdateSizes(copies=True, writes_gradients=True, has_temporaries=True)
    is_fused = adapter.is_fused(trained)
    return sizes, _UpdateSizes(not adapter.donate, bool(adapter.clip) or not is_fused, not is_fused)


def other_bytes(model: MeasuredModel, batch: Microbatches) -> int:
    """The batch, and on a GPU all else that torch's allocator has handed out, such as cuBLAS's workspaces."""
    tensors = list({id(leaf): leaf for leaf in flatten(batch.parts)[0] if isinstance(leaf, Tensor)}.values())
    size = sum(tensor.nbytes for tensor in tensors if tensor.layout is torch.strided)
    if model.device.type != "cuda":
        return size
    given = [x.moved if type(x) is Pending else x for x in (*model.leaves, *model.state, *tensors)]
    counted = sum(_size(x) for x in given if isinstance(x, Tensor) and x.is_cuda and x.layout is torch.strided)
    return size + max(0, torch.cuda.memory_allocated(model.device) - counted)


def available_bytes(world: World, device: torch.device, hardware: Hardware | None) -> int:
    """What one rank can use of its device, which it may have to share."""
    if hardware:
        return int(hardware.memory * _USABLE)
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return int(free * _USABLE / len(world.members))
    here = world.exchange(socket.gethostname(), "the hosts of plan").count(socket.gethostname())
    return int(_host_bytes() * _USABLE / here / len(world.members))


def _host_bytes() -> int:
    """The host's memory, or the limit of a control group around this process if that is less."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in _CGROUP_FILES else ():
            with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                sizes.append(int(Path(f"/sys/fs/cgroup/{controller}/{folder}", _CGROUP_FILES[controller]).read_text()))
    return min(sizes)


def _size(leaf: Any) -> int:
    local = dtensors.local(leaf)
    return int(local.numel() * local.itemsize)
