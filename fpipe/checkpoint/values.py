"""The leaves that are no tensors. The manifest has them as JSON, without their classes."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np

from fpipe.core.leaves import Elsewhere, has_data
from fpipe.core.stage import prefixes
from fpipe.core.trees import Tree, containers

VALUES = Elsewhere, int, float, str, type(None)


def plain(leaf: Any) -> Any:
    return leaf.item() if isinstance(leaf, np.generic) else leaf


def unstorable_settings(tree: Tree, leaves: Mapping[str, Any]) -> set[str]:
    """The paths of the leaves in a dataclass's static fields that JSON cannot hold, such as a function or a dtype."""
    if not (odd := [path for path, leaf in leaves.items() if not (has_data(leaf) or isinstance(plain(leaf), VALUES))]):
        return set()
    records = {at: dataclasses.fields(node) for at, node in containers(tree) if dataclasses.is_dataclass(node)}
    fields = [(at, field) for at in records for field in records[at]]
    static = {f"{at}.{field.name}" if at else field.name for at, field in fields if field.metadata.get("static")}
    return {path for path in odd if not static.isdisjoint(prefixes(path))}


def restored(saved: Any, like: Any) -> Any:
    """`saved`, as a member of an enum or a NumPy scalar if `like` is one and its class has that value."""
    if isinstance(like, Enum | np.generic):
        cls: Any = type(like)
        with suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
            if plain(value := cls(saved)) == saved or (saved != saved and value != value):  # NaN
                return value
    return saved
