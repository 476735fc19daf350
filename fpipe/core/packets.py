"""Activations in flat form, as they pass from stage to stage."""

import enum
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import strides
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error

# Values that cannot hide a tensor, whose gradient would be lost without a word.
PLAIN = (
    *(type(None), int, float, complex, str, bytes, range, slice, type(...), enum.Enum, np.generic, np.ndarray),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)


class Ref(NamedTuple):
    """The place of a tensor in a packet."""

    place: int


class Form(NamedTuple):
    """A tree with a `Ref` for each tensor."""

    structure: Structure
    leaves: tuple[Any, ...]


class Packet(NamedTuple):
    """A tree's distinct tensors, and the rest of it.

    `form` is None for a lone tensor. `wanted` has the places of the tensors that get cotangents, and `aliased` of those
    that share memory with another, or did before they travelled. The last `read_only` tensors may not be changed.
    """

    tensors: tuple[Tensor, ...]
    form: Form | None = None
    wanted: tuple[int, ...] = ()
    aliased: tuple[int, ...] = ()
    read_only: int = 0

    def tree(self) -> Tree:
        if self.form is None:
            return self.tensors[0]
        return self.form.structure.unflatten(
            [self.tensors[leaf.place] if type(leaf) is Ref else leaf for leaf in self.form.leaves]
        )

    def path(self, index: int) -> str:
        if self.form is None:
            return ""
        places = [leaf.place if type(leaf) is Ref else None for leaf in self.form.leaves]
        return self.form.structure.paths()[places.index(index)]

    def wanted_ids(self) -> list[int]:
        return [id(self.tensors[index]) for index in self.wanted]

    def wanting(self, ids: Container[int]) -> "Packet":
        """This packet, in which the tensors with these ids get cotangents."""
        return self._replace(wanted=tuple([index for index, x in enumerate(self.tensors) if id(x) in ids]))

    def copied(self) -> "Packet":
        """For a run that may change its input in place, when the input is needed again."""
        free = len(self.tensors) - self.read_only
        return self._replace(tensors=(*map(strides.copy, self.tensors[:free]), *self.tensors[free:]))

    def detached(self) -> "Packet":
        return Packet(tuple([tensor.detach() for tensor in self.tensors]), self.form, self.wanted, self.aliased)


def pack(tree: Tree, source: Packet | None = None) -> Packet:
    """Flatten a stage's output. `source` is the stage's input, whose aliases may live on in the output."""
    if type(tree) is Tensor and tree.layout is torch.strided:
        return Packet((tree,), None, (0,) if tree.requires_grad else ())
    leaves, structure = flatten(tree)
    tensors: list[Tensor] = []
    places: dict[int, Ref] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided:
            if id(leaf) not in places:
                places[id(leaf)] = Ref(len(tensors))
                tensors.append(leaf)
            leaves[index] = places[id(leaf)]
        elif not isinstance(leaf, PLAIN) or (isinstance(leaf, np.ndarray) and leaf.dtype == object):
            kind = f"{leaf.layout} tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
            raise Error(
                f"The {kind} at {structure.paths()[index] or 'the top'!r} of a stage's output cannot travel between "
                "stages. Use dense tensors, numbers, strings and None, in dicts, lists, tuples or dataclasses."
            )
    wanted = tuple([index for index, tensor in enumerate(tensors) if tensor.requires_grad])
    inherited = [source.tensors[index] for index in source.aliased] if source else []
    return Packet(tuple(tensors), Form(structure, tuple(leaves)), wanted, _aliased(tensors, inherited))


def _aliased(tensors: list[Tensor], inherited: list[Tensor]) -> tuple[int, ...]:
    if len(tensors) < 2:
        return ()
    spans = sorted((*span(t), index) for index, t in enumerate(tensors + inherited) if type(t) is Tensor and t.numel())
    found: set[int] = set()
    reach = holder = 0
    for start, stop, index in spans:
        if start < reach:
            found |= {index, holder}
        if stop > reach:
            reach, holder = stop, index
    return tuple(sorted(index for index in found if index < len(tensors)))


def span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
