"""Decides which leaves of a tree are updated, and with which options."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from fpipe.core import dtensors
from fpipe.core.leaves import SIXTEEN_BITS, Shard, data_of, differentiable, local_of, shape_of
from fpipe.core.origin import is_buffer
from fpipe.errors import Error, nearest
from fpipe.optim.algorithm import Options, Setting, is_array
from fpipe.optim.rules import Rule

PerPath = Mapping[str, Options] | Callable[[str, tuple[int, ...]], Options | None]


class UpdatePlan(NamedTuple):
    """What follows from a tree's form. Leaves of one kind share a setting."""

    paths: list[str]
    settings: dict[int, Setting]  # for the position of each leaf to update
    slot_names: list[str]


def survey(rules: Sequence[Rule], per_path: PerPath, masters: bool, leaves: list[Any], paths: list[str]) -> UpdatePlan:
    """A leaf follows the first rule that takes it. The last rule takes all."""
    patterns = [rule.where for rule in rules[:-1] if isinstance(rule.where, str)]
    for pattern in patterns if callable(per_path) else [*patterns, *per_path]:
        if not any(fnmatchcase(path, pattern) for path in paths):
            raise Error(f"The optimizer's pattern {pattern!r} matches no leaf.{nearest(pattern, paths)}")
    slots = {name: example for rule in rules for name, example in _slots(rule).items()}
    settings, by_kind = {}, {}
    for position, (path, leaf) in enumerate(zip(paths, leaves, strict=True)):
        if is_buffer(data_of(leaf)) or not differentiable(data := local_of(leaf)):
            continue
        if (special := dict(_special(per_path, path, shape := shape_of(leaf)) or {})).pop("frozen", False):
            continue
        _, algorithm, common = next(rule for rule in rules if rule.takes(path, shape))
        if dtensors.is_dtensor(leaf) and not algorithm.elementwise:
            raise Error(f"{algorithm.label} needs whole leaves, and {path!r} is a DTensor.")
        gathered = isinstance(leaf, Shard) and not algorithm.elementwise
        ndim = len(shape) if gathered else data.ndim
        if (kind := (algorithm, repr(special), gathered, ndim, data.dtype, data.device)) not in by_kind:
            options, mastered = {**common, **special}, masters and data.dtype in SIXTEEN_BITS
            try:
                example = algorithm.probe(options, ndim, torch.float32 if mastered else data.dtype)
            except Error as error:
                raise Error(f"For {path!r}: {error}") from error
            if added := example.keys() - slots.keys() - {"step"}:
                raise Error(f"The options for {path!r} add the slots {added}. `per_path` can only turn slots off.")
            by_kind[kind] = Setting(algorithm, options, example, mastered, gathered)
        settings[position] = by_kind[kind]
    return UpdatePlan(paths, settings, list(slots))


def _slots(rule: Rule) -> dict[str, Any]:
    """They follow from the rule alone, so every rank has the same. A plain count of updates needs no slot."""
    slots = rule.algorithm.probe(rule.options, 2, torch.float32)
    with suppress(Error):
        slots |= rule.algorithm.probe(rule.options, 1, torch.float32)
    return {name: x for name, x in slots.items() if name != "step" or is_array(x) or x != 1}


def _special(per_path: PerPath, path: str, shape: tuple[int, ...]) -> Options | None:
    if callable(per_path):
        return per_path(path, shape)
    return next((options for pattern, options in per_path.items() if fnmatchcase(path, pattern)), None)
