"""Stops a `torch.optim` optimizer that holds the tensors given to `shard`, and so would train nothing."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fpipe.core.leaves import data_of
from fpipe.errors import Error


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
                    f"The optimizer has the parameter {path!r} as it was given to pipe.shard, and the gradient is on "
                    "the copy that pipe.shard returned. Build the optimizer from fp.tree.leaves of that result."
                )

    def forget(key: int) -> None:
        watched.pop(key, None)
        if not watched:
            hook.remove()

    for original, copy, path in zip(originals, map(data_of, copies), paths, strict=True):
        if isinstance(copy, Tensor) and copy.requires_grad and original.is_leaf:
            watched[id(original)] = weakref.ref(original), weakref.ref(copy), path
            weakref.finalize(copy, forget, id(original))
    if watched:
        hook = register_optimizer_step_pre_hook(check)
