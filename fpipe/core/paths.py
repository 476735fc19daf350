"""Resolves the dotted paths that stages name."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from fpipe.core.origin import OptionalPath
from fpipe.core.stage import Stage, prefixes
from fpipe.core.trees import Structure, Tree, children_of, flatten
from fpipe.errors import Error, nearest


class Selection(NamedTuple):
    """What a pytree of paths picks from a flat tree. None in `places` stands for itself."""

    places: tuple[int | None, ...]
    structure: Structure

    @property
    def used(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(index for index in self.places if index is not None))

    def take(self, leaves: Sequence[Any] | Mapping[int, Any]) -> Tree:
        return self.structure.unflatten([None if index is None else leaves[index] for index in self.places])


class Finder:
    """Looks up dotted paths in one tree. Each container is indexed once, so a look-up costs only what it finds."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def find(self, path: str) -> Tree:
        """The part at `path`, or a KeyError. In a flat dictionary, a path also names the keys that extend it."""
        if isinstance(path, OptionalPath):
            with suppress(KeyError):
                return self.find(str(path))
            return None
        if not path:
            return self._tree
        if path in self._children:
            return self._children[path]._tree
        for prefix, rest in _splits(path):
            if prefix in self._children:
                return self._children[prefix].find(rest)
        return dict(self._extensions[path])

    @cached_property
    def _children(self) -> dict[str, "Finder"]:
        children = children_of(self._tree) or {}
        if isinstance(self._tree, tuple | list):  # a named tuple's fields have numbers too
            children |= dict(enumerate(self._tree))
        return {str(key): Finder(child) for key, child in children.items()}

    @cached_property
    def _extensions(self) -> dict[str, dict[str, Tree]]:
        """For each prefix of a dotted key, the children whose keys extend it, by the rest of the key."""
        found: dict[str, dict[str, Tree]] = {}
        for key, child in self._children.items():
            for prefix, rest in _splits(key):
                found.setdefault(prefix, {})[rest] = child._tree
        return found


def _splits(path: str) -> list[tuple[str, str]]:
    """What is before and after each dot."""
    parts = path.split(".")
    return [(".".join(parts[:index]), ".".join(parts[index:])) for index in range(1, len(parts))]


def select(requests: Iterable[tuple[str, Tree]], structure: Structure, tree_name: str) -> list[Selection]:
    """Resolve each (who asks, pytree of paths), and report every path that names nothing."""
    places = Finder(structure.unflatten(range(structure.size)))
    selections, faults = [], []
    for who, paths in requests:
        names, shape = flatten(paths)
        picked = []
        for name in names:
            if name is not None and not isinstance(name, str):
                raise Error(f"{who} must give dotted paths into the {tree_name}, not a {type(name).__name__}.")
            try:
                picked.append(None if name is None else places.find(name))
            except KeyError:
                picked.append(None)
                faults.append((who, str(name)))
        found, inner = flatten(shape.unflatten(picked))
        selections.append(Selection(tuple(found), inner))
    if faults:
        known = {prefix for path in structure.paths() for prefix in prefixes(path)}
        names = sorted(known, key=lambda name: (name.count("."), name))
        lines = [
            f"{who} names {name!r}, which is not in the {tree_name}.{nearest(name, names)}" for who, name in faults[:4]
        ]
        raise Error("\n".join(lines + [f"There are {len(faults) - 4} more."] * (len(faults) > 4)))
    return selections


def select_for(stages: Sequence[Stage], field: str, structure: Structure) -> list[Selection]:
    """What each stage's `params` or `state` picks."""
    requests = [(f"Stage {index} ({stage.name})", getattr(stage, field)) for index, stage in enumerate(stages)]
    return select(requests, structure, "parameters" if field == "params" else "state")


def frozen_places(stages: Sequence[Stage], frozen: Sequence[str], structure: Structure) -> frozenset[int]:
    """The leaves that the pipeline or any stage freezes."""
    requests = [
        ("`frozen`", frozen),
        *((f"Stage {index}'s `frozen`", stage.frozen) for index, stage in enumerate(stages)),
    ]
    listed = [(who, [paths] if isinstance(paths, str) else list(paths)) for who, paths in requests]
    return frozenset(index for selection in select(listed, structure, "parameters") for index in selection.used)
