"""The results of `global_norm` and `gather`, which have no derivative and refuse one.

To do so they keep their inputs' graph alive, which a logged norm must not do for long. So they become constants once
the pipeline trains other parameters.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fpipe.core.leaves import data_of, has_data
from fpipe.core.trees import flatten
from fpipe.pipeline.differentiable import without_derivative
from fpipe.pipeline.sources import sources_of

T = TypeVar("T")


class _Inputs(NamedTuple):
    ids: set[int]
    are_leaves: bool  # of autograd's graph


class Underived:
    """Those of one pipeline."""

    def __init__(self) -> None:
        self._results = WeakTensorKeyDictionary()  # each with its `_Inputs`, until the parameters change
        self._trained: set[int] = set()

    def refusing(self, tree: T, inputs: Sequence[Tensor]) -> T:
        """`tree`, which depends on `inputs`, such that a derivative through it is refused rather than zero."""
        if not inputs or not torch.is_grad_enabled():
            return tree
        tree = cast(T, without_derivative(tree, inputs))
        known = _Inputs(set(map(id, inputs)), all(tensor.is_leaf for tensor in inputs))
        self._results.update({data_of(leaf): known for leaf in flatten(tree)[0] if has_data(leaf)})
        return tree

    def note_training(self, leaves: Sequence[Any]) -> None:
        """A result from these very parameters may be a term of this call's loss, so it lasts until the next change."""
        before, self._trained = self._trained, {id(data_of(leaf)) for leaf in leaves if has_data(leaf)}
        if before == self._trained:
            return
        sources = cache(lambda: {id(source.tensor) for source in sources_of(dict(enumerate(leaves)))})
        for result, inputs in list(self._results.items()):
            if inputs and (inputs.ids <= self._trained or (inputs.are_leaves and inputs.ids <= sources())):
                self._results[result] = None
            else:
                del self._results[result.detach_()]
