"""A tree's containers as JSON. Classes are left out, since rebuilding them would run code that a file names."""

from collections.abc import Iterator
from typing import Any

from fpipe.core.trees import Structure, Tree, fields_of, flatten

Outline = Any  # a leaf's path, {"dict": [[key, outline], ...]}, {"list": [outline, ...]} or {"tuple": [outline, ...]}


def outline_of(structure: Structure, paths: list[str]) -> Outline:
    return _outline(structure.unflatten(paths))


def _outline(node: Tree) -> Outline:
    if isinstance(node, str):
        return node
    children = children_of(node)
    if fields_of(node) is None and list(children) == list(range(len(children))):
        return {"tuple" if isinstance(node, tuple) else "list": [_outline(child) for child in children.values()]}
    return {"dict": [[key if isinstance(key, int) else str(key), _outline(x)] for key, x in children.items()]}


def children_of(node: Tree) -> dict[Any, Tree]:
    """A container's children, by the names that they have in paths."""
    if (fields := fields_of(node)) is not None:
        return fields
    if type(node) in (list, tuple):
        return dict(enumerate(node))
    children, structure = flatten(node, lambda child: child is not node)
    return {keys[0]: child for keys, child in zip(structure.keys(), children, strict=True)}


def paths_of(outline: Outline) -> Tree:
    """The tree, with each leaf's path as the leaf."""
    if isinstance(outline, str):
        return outline
    if "dict" in outline:
        return {key: paths_of(child) for key, child in outline["dict"]}
    return tuple(map(paths_of, outline["tuple"])) if "tuple" in outline else list(map(paths_of, outline["list"]))


def containers(paths: Tree, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each container in a result of `paths_of`, after its dotted path."""
    if not isinstance(paths, str):
        yield ".".join(keys), paths
        for key, child in paths.items() if isinstance(paths, dict) else enumerate(paths):
            if not isinstance(child, str):
                yield from containers(child, (*keys, str(key)))
