"""Stand-ins through which each call of a copied module goes to a handler.

A call includes the module's hooks. If it has any, each of them and the forward goes to the handler again, as a *piece*.
So a later stage can pass over the hooks of a module that it cannot pass over as a whole, such as one that spans a cut.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Protocol

from torch import nn

from fpipe.core import internals

FORWARD = "the forward"  # as a piece
ADDED = "a hook that the call registered"  # It may fill the call's local variables, so later stages run it too.
# Takes the module's name, the piece or "" for a whole call, the function, and its arguments.
Handler = Callable[[str, str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Owner(Protocol):
    handler: Handler

    def added_hooks(self) -> range: ...


def stand_ins(owner: _Owner, name: str, module: nn.Module, own: Callable[..., Any] | None) -> dict[str, Any]:
    """The attributes that send a module's calls to its owner's handler. `own` is a forward in its own attribute."""
    forward = _Forward(owner, name, weakref.ref(module), own)
    return {"forward": forward, internals.CALL: forward.call}


@dataclass(eq=False, slots=True)
class _Forward:
    owner: _Owner
    name: str
    module: Callable[[], Any]
    own: Callable[..., Any] | None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or type(module := self.module()).forward.__get__(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.owner.handler(self.name, "", self.__wrapped__, args, kwargs)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        if internals.calls_forward_alone(module := self.module()):
            return module.forward(*args, **kwargs)
        return self.owner.handler(self.name, "", self._in_pieces, args, kwargs)

    def _in_pieces(self, /, *args: Any, **kwargs: Any) -> Any:
        """torch runs the hooks. For the time of the call, their tables have stand-ins."""
        module = self.module()
        forward = self.__wrapped__ if module.forward is self else module.forward
        # A backward hook ties a call's inputs to its outputs, so its forward cannot be passed over alone.
        piece = forward if internals.has_backward_hooks(module) else partial(self._forward, forward)
        swaps = [(vars(module), "forward", module.forward, piece)]
        for table in internals.forward_hook_tables(module):
            swaps += [(table, key, x, SharedHook(x, partial(self._hook, key, x))) for key, x in table.items()]
        for table, key, _, new in swaps:
            table[key] = new
        try:
            return getattr(type(module), internals.CALL)(module, *args, **kwargs)
        finally:
            for table, key, old, new in swaps:
                if table.get(key) is new:
                    table[key] = old

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.owner.handler(self.name, FORWARD, forward, args, kwargs)

    def _hook(self, key: int, hook: Callable[..., Any], *args: Any) -> Any:
        if args[0] is not self.module():  # a global hook, in the call of a submodule
            return hook(*args)
        return self.owner.handler(self.name, ADDED if key in self.owner.added_hooks() else label(hook), hook, args, {})


@dataclass(eq=False, slots=True)
class SharedHook:
    """Takes the place of a hook. All copies of a module share it."""

    hook: Callable[..., Any]
    call: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)

    def __deepcopy__(self, memo: Any) -> "SharedHook":
        return self


def rebound(fn: Any, of: Callable[[Any], Any]) -> Any:
    """A method, a partial or a function, with `of` applied to what it is bound to, and to the globals that it names."""
    if type(fn) is MethodType:
        return MethodType(fn.__func__, of(fn.__self__))
    if type(fn) is partial:
        return partial(of(fn.func), *map(of, fn.args), **{key: of(x) for key, x in fn.keywords.items()})
    if type(fn) is not FunctionType:
        return fn
    cells = tuple(_rebound_cell(cell, of) for cell in fn.__closure__ or ())
    named = {name: fn.__globals__[name] for name in fn.__code__.co_names if name in fn.__globals__}
    others = {name: value for name, old in named.items() if (value := of(old)) is not old}
    scope = fn.__globals__ | others if others else fn.__globals__
    new = FunctionType(fn.__code__, scope, fn.__name__, tuple(map(of, fn.__defaults__ or ())), cells)
    new.__kwdefaults__ = fn.__kwdefaults__
    return new


def _rebound_cell(cell: CellType, of: Callable[[Any], Any]) -> CellType:
    with suppress(ValueError):  # it is empty
        if (value := of(cell.cell_contents)) is not cell.cell_contents:
            return CellType(value)
    return cell


def label(hook: Any) -> str:
    """The same in all processes, and for all hooks that run the same code."""
    if isinstance(hook, SharedHook | partial):
        return label(hook.hook if isinstance(hook, SharedHook) else hook.func)
    code = getattr(hook, "__code__", None)
    return f"the hook {code.co_qualname} in line {code.co_firstlineno}" if code else f"a {type(hook).__name__} hook"
