"""Runs the hooks of a module's parameters once, on a step's whole gradients, as one `backward()` would."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fpipe.core import internals
from fpipe.core.leaves import Elsewhere, Shard, data_of
from fpipe.core.origin import Hook, Origin
from fpipe.core.stage import Stage
from fpipe.core.trees import tree_map
from fpipe.errors import Error

Hooked = Mapping[str, tuple[Origin, str]]  # by path, a parameter's module and its name there


def hooked_paths(stages: Sequence[Stage], *, sharded: bool = False) -> Hooked:
    hooked = {
        path: (stage.origin, name)
        for stage in stages
        if stage.origin
        for name, path in stage.params.items()
        if name in stage.origin.hooks
    }
    if hooked and sharded:
        raise _needs_whole(min(hooked))
    return hooked


def _needs_whole(path: str) -> Error:
    return Error(
        f"The parameter {path!r} has a hook, which needs its whole gradient, and sharded=True gives each replica a "
        "part. Drop sharded=True, or remove the hook and change the gradients after the step."
    )


def copy_hooks(originals: Sequence[Any], copies: Sequence[Any], paths: Sequence[str], stages: Sequence[Stage]) -> None:
    """Give the leaves that `shard` returns the hooks of those that it was given, unless the step itself runs them."""
    trained = {path: x for path, x in zip(paths, originals, strict=True) if isinstance(x, Tensor) and x.requires_grad}
    origin = Origin(parameter_name=WeakIdKeyDictionary({leaf: path for path, leaf in trained.items()}).get)
    in_step = {(path, id(hook)) for path, (its, name) in hooked_paths(stages).items() for hook in its.hooks[name]}
    for path, copy in zip(paths, copies, strict=True):
        if path not in trained or isinstance(copy, Elsewhere):
            continue
        hooks = [hook for hook in internals.gradient_hooks(trained[path]) if (path, id(hook)) not in in_step]
        if isinstance(copy, Shard) and hooks:
            raise _needs_whole(path)
        for hook in hooks:
            copy.register_hook(partial(_call, hook, origin, path, copy.detach()))
        for hook in internals.accumulation_hooks(trained[path]):
            data_of(copy).register_post_accumulate_grad_hook(hook)


def _call(hook: Hook, origin: Origin, name: str, value: Tensor, grad: Tensor) -> Tensor | None:
    with _CurrentValue(origin, name, value):
        return hook(grad)


def after_hooks(
    hooked: Hooked, paths: Sequence[str], leaves: Sequence[Any], grads: list[Any], *, to_autograd: bool = False
) -> list[Any]:
    """`grads`, as the hooks leave them. If they go on `to_autograd`, it runs the hooks that the leaves have."""

    def run(path: str, leaf: Any, grad: Any) -> Any:
        if path not in hooked or not isinstance(grad, Tensor):
            return grad
        origin, name = hooked[path]
        for hook in origin.hooks[name]:
            if to_autograd and hook in internals.gradient_hooks(leaf):
                continue
            if (result := _call(hook, origin, name, leaf.detach(), grad)) is None:
                continue
            if not isinstance(result, Tensor) or (result.shape, result.dtype) != (grad.shape, grad.dtype):
                raise Error(f"A hook of {name!r} must return None, or a tensor with its gradient's shape and dtype.")
            grad = grad.copy_(result.clone())  # the result may be a view of it, or a tensor that the hook keeps
        return grad

    return list(map(run, paths, leaves, grads)) if hooked else grads


class _CurrentValue(TorchFunctionMode):
    """A hook that reads its parameter gets the step's value, since the module's own is never updated."""

    def __init__(self, origin: Origin, name: str, value: Tensor) -> None:
        self.origin, self.name, self.value = origin, name, value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._current, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _current(self, argument: Any) -> Any:
        name = self.origin.parameter_name(argument) if isinstance(argument, Tensor) else None
        if name not in (None, self.name):
            raise Error(
                f"A hook of {self.name!r} reads the parameter {name!r}, which another rank may hold. Remove the hook, "
                "and change the gradients after the step."
            )
        return argument if name is None else self.value
