"""Tells the stages' tensors in a tree, where they may lie under any prefix, as in "ema.layers.0.mask"."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fpipe.core.leaves import data_of
from fpipe.core.origin import mark_buffer
from fpipe.core.stage import Stage, prefixes, suffixes
from fpipe.core.trees import flatten


class Names(NamedTuple):
    """The names that the stages' modules have for their tensors, and the paths that other stages name."""

    every: Collection[str]
    parameters: Collection[str]
    aliases: Mapping[str, str]  # from each other name of a tied tensor to the one that the tree has
    saved: Mapping[str, Tensor]  # buffers that are leaves or state, with the values that they were built with
    constant: Collection[str]  # those of them that are leaves
    unsaved: Mapping[str, Tensor]  # the other buffers
    by_hand: Counter[str]  # how often stages without a module name each path

    @staticmethod
    def of(stages: Sequence[Stage]) -> "Names":
        origins = {id(stage.origin.saved): stage.origin for stage in stages if stage.origin}.values()
        leaves = {name for stage in stages if stage.origin for name in stage.params}
        aliases = {alias: name for origin in origins for alias, name in origin.aliases.items()}
        saved = {name: buffer for origin in origins for name, buffer in origin.saved.items()}
        unsaved = {name: buffer for origin in origins for name, buffer in origin.unsaved.items()}
        by_hand = Counter(path for stage in stages if not stage.origin for path in flatten(stage.params)[0])
        every = {*leaves, *aliases, *saved, *unsaved}
        return Names(every, leaves - saved.keys(), aliases, saved, leaves & saved.keys(), unsaved, by_hand)

    def name(self, path: str) -> str:
        """The longest of a module's names that `path` ends in, or ""."""
        return next((name for name in suffixes(path) if name in self.every), "") if self.every else ""

    def prefix(self, path: str) -> str:
        return path.removesuffix(self.name(path))

    def first(self, path: str) -> str:
        """`path`, with a tied tensor under the name that the tree has for it."""
        name = self.name(path)
        return path.removesuffix(name) + self.aliases.get(name, name)

    def root_if_tied(self, path: str) -> str | None:
        """If stages without a module name this leaf more than once: the prefix of the tree that they mean."""
        for name in suffixes(path):
            if readers := sum(self.by_hand[prefix] for prefix in prefixes(name)):
                return path.removesuffix(name) if readers > 1 else None
        return None


def mark_buffers(leaves: Sequence[Any], paths: Sequence[str], stages: Sequence[Stage]) -> None:
    """Mark the leaves that are a module's constant buffers."""
    names = Names.of(stages)
    for path, leaf in zip(paths, leaves, strict=True) if names.constant else ():
        if isinstance(data_of(leaf), Tensor) and names.name(path) in names.constant:
            mark_buffer(data_of(leaf))
