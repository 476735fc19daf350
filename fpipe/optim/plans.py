"""Decides which leaves of a tree are updated, and with which options."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from fpipe.core import dtensors
from fpipe.core.leaves import SIXTEEN_BITS, Shard, data_of, differentiable, local_of, shape_of
from fpipe.core.origin import is_buffer
from fpipe.errors import Error, nearest
from fpipe.optim.algorithm import Algorithm, Options, Setting, is_array

PerPath = Mapping[str, Options] | Callable[[str, tuple[int, ...]], Options | None]


class Plan(NamedTuple):
    """What follows from a tree's form. Leaves of one kind share a setting."""

    paths: list[str]
    settings: dict[int, Setting]  # for the position of each leaf to update
    slot_names: list[str]


def is_spread(leaf: Any) -> bool:
    return isinstance(leaf, Shard) or dtensors.is_dtensor(leaf)


def survey(
    algorithm: Algorithm, common: Options, per_path: PerPath, masters: bool, leaves: list[Any], paths: list[str]
) -> Plan:
    for pattern in () if callable(per_path) else per_path:
        if not any(fnmatchcase(path, pattern) for path in paths):
            raise Error(f"The pattern {pattern!r} of `per_path` matches no leaf.{nearest(pattern, paths)}")
    # Slots are named from the common options alone, so that every rank has the same ones.
    slots = algorithm.probe(common, 2, torch.float32)
    with suppress(Error):
        slots |= algorithm.probe(common, 1, torch.float32)
    settings, by_kind = {}, {}
    for position, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        if is_buffer(data_of(leaf)) or not differentiable(data := local_of(leaf)):
            continue
        if (special := dict(_special(per_path, path, shape_of(leaf)) or {})).pop("frozen", False):
            continue
        if is_spread(leaf) and not algorithm.elementwise:
            raise Error(f"{algorithm.label} needs whole leaves, and this process has a part of {path!r}.")
        if (kind := (repr(special), data.ndim, data.dtype, data.device)) not in by_kind:
            options, mastered = {**common, **special}, masters and data.dtype in SIXTEEN_BITS
            try:
                example = algorithm.probe(options, data.ndim, torch.float32 if mastered else data.dtype)
            except Error as error:
                raise Error(f"For {path!r}: {error}") from error
            if added := example.keys() - slots.keys():
                raise Error(f"The options for {path!r} add the slots {added}. `per_path` can only turn slots off.")
            by_kind[kind] = Setting(options, example, mastered)
        settings[position] = by_kind[kind]
    return Plan(paths, settings, [name for name, x in slots.items() if name != "step" or is_array(x) or x != 1])


def _special(per_path: PerPath, path: str, shape: tuple[int, ...]) -> Options | None:
    if callable(per_path):
        return per_path(path, shape)
    return next((options for pattern, options in per_path.items() if fnmatchcase(path, pattern)), None)
