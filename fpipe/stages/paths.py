"""Resolves the dotted paths that stages name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fpipe.errors import Error, nearest
from fpipe.stages.stage import Stage
from fpipe.stages.trees import Structure, Tree, fields_of, flatten


class Selection(NamedTuple):
    """What a pytree of paths picks from a flat tree. None in `places` stands for itself."""

    places: tuple[int | None, ...]
    structure: Structure

    @property
    def used(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(at for at in self.places if at is not None))

    def take(self, leaves: Sequence[Any] | Mapping[int, Any]) -> Tree:
        return self.structure.unflatten([None if at is None else leaves[at] for at in self.places])


def subtree(tree: Tree, path: str) -> Tree:
    """The part of `tree` at `path`, or a KeyError. In a flat dictionary, a path also names the keys that extend it."""
    if not path:
        return tree
    if isinstance(tree, dict) and path in tree:
        return tree[path]
    if isinstance(tree, tuple | list):
        first, _, rest = path.partition(".")
        if first.isdecimal() and int(first) < len(tree):
            return subtree(tree[int(first)], rest)
        children = dict(zip(getattr(tree, "_fields", ()), tree, strict=False))
    else:
        children = fields_of(tree) or {}
    named = {str(key): child for key, child in children.items()}
    for key, child in named.items():
        if key == path or path.startswith(key + "."):
            return subtree(child, path[len(key) + 1 :])
    if below := {key[len(path) + 1 :]: child for key, child in named.items() if key.startswith(path + ".")}:
        return below
    raise KeyError(path)


def select(requests: Iterable[tuple[str, Tree]], structure: Structure, tree_name: str) -> list[Selection]:
    """Resolve each (who asks, pytree of paths), and report every path that names nothing."""
    places = structure.unflatten(range(structure.size))
    selections, faults = [], []
    for who, paths in requests:
        names, shape = flatten(paths)
        picked = []
        for name in names:
            if name is not None and not isinstance(name, str):
                raise Error(f"{who} must give dotted paths into the {tree_name}, not a {type(name).__name__}.")
            try:
                picked.append(None if name is None else subtree(places, name))
            except KeyError:
                picked.append(None)
                faults.append((who, str(name)))
        found, inner = flatten(shape.unflatten(picked))
        selections.append(Selection(tuple(found), inner))
    if faults:
        known = {
            ".".join(parts[:n]) for p in structure.paths() for parts in [p.split(".")] for n in range(len(parts) + 1)
        }
        names = sorted(known, key=lambda name: (name.count("."), name))
        lines = [
            f"{who} names {name!r}, which is not in the {tree_name}.{nearest(name, names)}" for who, name in faults[:4]
        ]
        raise Error("\n".join(lines + [f"There are {len(faults) - 4} more."] * (len(faults) > 4)))
    return selections


def select_for(stages: Sequence[Stage], field: str, structure: Structure) -> list[Selection]:
    """What each stage's `params` or `state` picks."""
    requests = [(f"Stage {at} ({stage.name})", getattr(stage, field)) for at, stage in enumerate(stages)]
    return select(requests, structure, "parameters" if field == "params" else "state")


def frozen_places(stages: Sequence[Stage], frozen: Sequence[str], structure: Structure) -> frozenset[int]:
    """The leaves that the pipeline or any stage freezes."""
    requests = [("`frozen`", frozen), *((f"Stage {at}'s `frozen`", stage.frozen) for at, stage in enumerate(stages))]
    listed = [(who, [paths] if isinstance(paths, str) else list(paths)) for who, paths in requests]
    return frozenset(at for selection in select(listed, structure, "parameters") for at in selection.used)
