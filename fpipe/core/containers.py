"""Gives each call of a stage its own dicts and lists, and tells what it did to them.

This runs for every call, so the common containers do not go through `trees.flatten`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fpipe.core.trees import Tree, flatten

_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_LEAVES = _ATOMS | {Tensor}


def fresh(tree: Tree, convert: Callable[[Tensor], Tensor] | None = None) -> Tree:
    """The same leaves in new containers. Each tensor goes through `convert`, if that is given."""
    kind = type(tree)
    if kind is dict:
        if convert is None and _LEAVES.issuperset(map(type, tree.values())):
            return tree.copy()
        return {key: fresh(child, convert) for key, child in tree.items()}
    if isinstance(tree, Tensor):
        return tree if convert is None else convert(tree)
    if kind in _ATOMS:
        return tree
    if kind is list or kind is tuple:
        return kind(tree if _ATOMS.issuperset(map(type, tree)) else [fresh(child, convert) for child in tree])
    leaves, structure = flatten(tree)
    return structure.unflatten([convert(x) if convert and isinstance(x, Tensor) else x for x in leaves])


def changed_path(copy: Tree, original: Tree) -> str | None:
    """The dotted path at which a `fresh` copy no longer has the original's leaves, or None."""
    if copy is original:
        return None
    if isinstance(original, Tensor):  # A `Pending` one may have given way to its copy on the device.
        return None if isinstance(copy, Tensor) and copy is getattr(original, "moved", None) else ""
    kind = type(original)
    if type(copy) is not kind:
        return ""
    if kind is dict:
        if copy.keys() != original.keys():
            return str(next(iter(copy.keys() ^ original.keys())))
        keys: Any = original
    elif kind is list or kind is tuple:
        if len(copy) != len(original):
            return ""
        keys = range(len(original))
    else:
        return _changed_leaf(copy, original)
    for key in keys:
        if copy[key] is not original[key] and (path := changed_path(copy[key], original[key])) is not None:
            return f"{key}.{path}" if path else str(key)
    return None


def _changed_leaf(copy: Tree, original: Tree) -> str | None:
    (leaves, structure), (expected, expected_structure) = flatten(copy), flatten(original)
    if structure != expected_structure or (leaves and leaves[0] is copy):
        return ""
    changed = (index for index, leaf in enumerate(leaves) if changed_path(leaf, expected[index]) is not None)
    return next((structure.paths()[index] for index in changed), None)
