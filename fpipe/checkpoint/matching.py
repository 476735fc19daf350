"""Matches the tree that a load asks for with the one that was saved, before any data is read."""

import copy
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fpipe.checkpoint.blocks import whole_box
from fpipe.checkpoint.manifest import Entry, Manifest, StoredBox, paths_of, refuse, unique_paths
from fpipe.checkpoint.names import Names
from fpipe.core.leaves import SIXTEEN_BITS, Elsewhere, data_of, has_data, local_of, shape_of
from fpipe.core.origin import is_buffer
from fpipe.core.stage import prefixes
from fpipe.core.trees import Structure, Tree, children_of, containers, flatten, tree_map
from fpipe.errors import Error, nearest


class Match(NamedTuple):
    """For each path of the result, the leaf that gives its form, and the `Entry` or Python value that was saved."""

    structure: Structure
    wanted: dict[str, Any]
    found: dict[str, Any]


def match(like: Tree, saved: Manifest, names: Names) -> Match:
    """Raise unless every leaf of `like` can be loaded. Without `like`, all that was saved is wanted."""
    stored = dict(containers(whole := paths_of(saved.outline)))
    if like is None:
        paths, structure = flatten(whole)
        return Match(structure, {path: _template(saved, path) for path in paths}, saved.leaves)
    asked = dict(containers(like))
    leaves, structure = flatten(like if all(map(children_of, asked.values())) else _filled(like, stored, saved))
    wanted = dict(zip(unique_paths(structure), leaves, strict=True))
    found = saved.leaves | _older_optimizer_states(wanted, stored, saved)
    unsaved = _unsaved_buffers(wanted, saved, names if names.every else _marked_names(leaves, structure))
    found = {path: leaf for path, leaf in found.items() if path not in unsaved}

    missing = [path for path in wanted if path not in found and path not in unsaved]
    faults = [f"{path!r} is missing." for path in missing]
    if missing:
        faults[0] += nearest(missing[0], saved.leaves)
    for path, leaf in wanted.items():
        if path in found and not isinstance(leaf, Elsewhere):
            here, there = Entry(shape_of(leaf), local_of(leaf).dtype) if has_data(leaf) else leaf, found[path]
            if Entry in (type(here), type(there)) and not (type(here) is type(there) and here[:2] == there[:2]):
                faults.append(f"{path!r} is {there} there, and {here} here.")
    for path, items in asked.items():
        if isinstance(items, list | deque) and 0 < len(items) < len(stored.get(path, ())):
            faults.append(
                f"{path!r} has {len(stored[path])} entries there, and {len(items)} here. Pass an empty list to get "
                "them all, or a dict by index to pick some."
            )
    refuse(faults, "The checkpoint does not fit this tree.")
    return Match(structure, wanted, found)


def _marked_names(leaves: Sequence[Any], structure: Structure) -> Names:
    """What the tree itself tells of a module, whose names are the keys of one flat dictionary."""
    if not any(is_buffer(data_of(leaf)) for leaf in leaves):
        return Names.of(())
    keys = ["".join(map(str, keys[-1:])) for keys in structure.keys()]  # noqa: SIM118
    constant = {key for key, leaf in zip(keys, leaves, strict=True) if is_buffer(data_of(leaf))}
    return Names.of(())._replace(every=set(keys), constant=constant)


def _unsaved_buffers(wanted: dict[str, Any], saved: Manifest, names: Names) -> set[str]:
    """The paths of a module's constant buffers that were not saved. Such a buffer keeps the module's values.

    When format 1 was written, they were not leaves. A run that resumed from it may have saved None for them. An
    optimizer has None or blank slots for them.
    """

    def is_unsaved(path: str, leaf: Any) -> bool:
        if path not in saved.leaves:
            return saved.version == 1
        there = saved.leaves[path]
        return there is None if has_data(leaf) else leaf is None and isinstance(there, Entry) and there.is_blank

    return {path for path, leaf in wanted.items() if names.name(path) in names.constant and is_unsaved(path, leaf)}


def _template(saved: Manifest, path: str) -> Any:
    """The leaf of `like` that loads this one as it was saved."""
    leaf = saved.leaves[path]
    return torch.empty((), dtype=leaf.dtype, device="meta").expand(leaf.shape) if isinstance(leaf, Entry) else leaf


def _filled(like: Tree, stored: dict[str, Any], saved: Manifest) -> Tree:
    """`like`, with what was saved in each of its empty containers, such as the state of a fresh torch optimizer."""

    def fill(path: str, node: Any) -> Any:
        if path not in occupied or children_of(node) != {}:
            return node
        contents = tree_map(partial(_template, saved), stored.get(path, ()))
        if isinstance(node, dict) and isinstance(contents, dict):
            (full := copy.copy(node)).update(contents)
            return full
        if type(node) in (list, tuple) and contents and not isinstance(contents, dict):
            return type(node)(contents)
        if type(node) is deque and isinstance(contents, list) and 0 < len(contents) <= (node.maxlen or math.inf):
            return deque(contents, node.maxlen)
        raise Error(
            f"{path!r} is an empty {type(node).__name__} here, which cannot take what was saved there. Give it the "
            "form that was saved, or leave it out of `like`."
        )

    occupied = {prefix for path in saved.leaves for prefix in prefixes(path)}
    nodes, structure = flatten(like, lambda node: children_of(node) == {})
    return structure.unflatten([fill(path, node) for path, node in zip(structure.paths(), nodes, strict=True)])


def is_optimizer_state(node: Tree) -> bool:
    return isinstance(node, dict) and node.keys() >= {"step", "counts", "slots"}


def _older_optimizer_states(wanted: dict[str, Any], stored: dict[str, Any], saved: Manifest) -> dict[str, Any]:
    """What lets a state of `fp.optim` that has no master weights, or no count of skips, stand for one that has.

    Its 16-bit slots are read as float32. Its masters are zeros, which the next update replaces with the parameters.
    """
    states = [path for path, x in stored.items() if is_optimizer_state(x)]
    masters, slots = (tuple(f"{path}.{key}" if path else key for path in states) for key in ("masters.", "slots."))
    skips = (f"{path}.skipped" if path else "skipped" for path in states)
    stand_ins: dict[str, Any] = {path: 0 for path in skips if path not in saved.leaves}
    for path, leaf in wanted.items():
        if not f"{path}.".startswith(masters + slots):
            continue
        found, float32 = saved.leaves.get(path), has_data(leaf) and local_of(leaf).dtype == torch.float32
        narrow = isinstance(found, Entry) and found.dtype in SIXTEEN_BITS
        if found is None and f"{path}.".startswith(masters):
            zeros = (StoredBox(whole_box(shape_of(leaf)), None),) if float32 else ()
            stand_ins[path] = Entry(shape_of(leaf), torch.float32, zeros) if float32 else None
        elif narrow and float32 and f"{path}.".startswith(slots):
            stand_ins[path] = saved.leaves[path]._replace(dtype=torch.float32)
    return stand_ins
