"""Divides a model's layers into the files of an export, and those among the processes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import zip_longest
from typing import NamedTuple

from fpipe.checkpoint.division import FILE_BYTES


class Layer(NamedTuple):
    """Tensors that are converted together."""

    names: list[str]
    nbytes: int


class WeightFile(NamedTuple):
    """`holder` is the process that has these tensors and writes them. With None, process 0 gathers them first."""

    name: str
    tensors: list[str]
    holder: int | None


def rounds(layers: Sequence[Layer], writable: Sequence[Collection[int]], prefix: str) -> list[list[WeightFile]]:
    """The files, in rounds of at most one for each process. `writable` has the layers that each can write."""
    groups = _grouped(layers, writable)
    total, number = sum(map(len, groups.values())), 0
    files = defaultdict(list)
    for holder, own in groups.items():
        for group in own:
            number += 1
            files[holder].append(WeightFile(f"{prefix}-{number:05}-of-{total:05}.safetensors", group.names, holder))
    gathered = [[file] for file in files.pop(None, [])]
    return gathered + [list(filter(None, each)) for each in zip_longest(*files.values())]


def _grouped(layers: Sequence[Layer], writable: Sequence[Collection[int]]) -> dict[int | None, list[Layer]]:
    """A layer goes to the least loaded process that can write it, and joins that one's last file if there is room."""
    groups: dict[int | None, list[Layer]] = defaultdict(list)
    loads: Counter[int | None] = Counter()
    for number, layer in enumerate(layers):
        able = [process for process, numbers in enumerate(writable) if number in numbers]
        holder = min(able, key=lambda process: loads[process], default=None)
        loads[holder] += layer.nbytes
        if (own := groups[holder]) and own[-1].nbytes + layer.nbytes <= FILE_BYTES:
            own[-1] = Layer(own[-1].names + layer.names, own[-1].nbytes + layer.nbytes)
        else:
            own.append(layer)
    return groups
