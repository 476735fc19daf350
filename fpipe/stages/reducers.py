"""How values combine over microbatches and replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fpipe.errors import Error
from fpipe.stages.trees import Tree, flatten


@dataclass(frozen=True)
class Mean:
    """The sum of all totals over the sum of all counts."""

    total: Any
    count: Any


@dataclass(frozen=True)
class Sum:
    """The sum of all totals."""

    total: Any


@dataclass(frozen=True)
class Concat:
    """The values joined along dimension 0, in the batch's order. `x` may be a pytree."""

    x: Any
