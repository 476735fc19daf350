"""Stops a `torch.optim` optimizer that holds what `shard` was given, or its sources, and so would train nothing."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fpipe.core.leaves import data_of
from fpipe.errors import Error
from fpipe.pipeline.calls import requiring_grad
from fpipe.pipeline.sources import sources_of


def guard_optimizers(originals: Sequence[Any], copies: Sequence[Any], paths: Sequence[str]) -> None:
    """Watch optimizer steps for as long as a copy that requires grad lives. Only a hook on all of them can see this."""
    watched: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Tensor], str]] = {}

    def check(optimizer: Optimizer, *_: Any) -> None:
        held = {id(leaf) for group in optimizer.param_groups for leaf in group["params"]}
        for key in held & watched.keys():
            original, copy, path = watched[key][0](), watched[key][1](), watched[key][2]
            if original is None or copy is None or id(copy) in held:
                continue
            if original.grad is None and copy.grad is not None:
                raise Error(
                    f"The optimizer has the parameter {path!r} as it was given to pipe.shard, or what that was "
                    "computed from, and the gradient is on the copy that pipe.shard returned. Build the optimizer from "
                    "fp.tree.leaves of that result. Weights that follow from others are computed within the stages."
                )

    def forget(key: int) -> None:
        watched.pop(key, None)
        if not watched:
            hook.remove()

    trained = {place: originals[place] for place in requiring_grad(copies)}
    for original, (place, *_) in sources_of(trained):
        copy = data_of(copies[place])
        watched[id(original)] = weakref.ref(original), weakref.ref(copy), paths[place]
        weakref.finalize(copy, forget, id(original))
    if watched:
        hook = register_optimizer_step_pre_hook(check)
