"""A tree's containers as JSON. Classes are left out, since rebuilding them would run code that a file names."""

from typing import Any

from fpipe.core.trees import Structure, Tree, children_of, fields_of

Outline = Any  # a leaf's path, {"dict": [[key, outline], ...]}, {"list": [outline, ...]} or {"tuple": [outline, ...]}


def outline_of(structure: Structure, paths: list[str]) -> Outline:
    return _outline(structure.unflatten(paths))


def _outline(node: Tree) -> Outline:
    if isinstance(node, str):
        return node
    children = children_of(node) or {}
    if fields_of(node) is None and list(children) == list(range(len(children))):
        return {"tuple" if isinstance(node, tuple) else "list": [_outline(child) for child in children.values()]}
    return {"dict": [[key if isinstance(key, int) else str(key), _outline(x)] for key, x in children.items()]}


def paths_of(outline: Outline) -> Tree:
    """The tree, with each leaf's path as the leaf."""
    if isinstance(outline, str):
        return outline
    if "dict" in outline:
        return {key: paths_of(child) for key, child in outline["dict"]}
    return tuple(map(paths_of, outline["tuple"])) if "tuple" in outline else list(map(paths_of, outline["list"]))
