"""Gives a stage of `from_module` a carry: the keys and values of its attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fpipe.core.carries import CarryCall
from fpipe.core.origin import Joined
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.hf.attention import WithPast, attending

Fn = Callable[..., Any]


def carrying(stage: Stage) -> Stage:
    assert stage.origin
    origin = replace(stage.origin, join=partial(_join, stage.origin.join))
    return replace(stage, fn=CarryingPart(stage.fn, stage.name), carry=True, origin=origin)


@dataclass(eq=False)
class CarryingPart:
    """The function of such a stage. `part` is the one without a carry."""

    part: Fn
    __name__: str = ""

    def __call__(self, params: Tree, x: Tree, batch: Tree, past: Tree) -> tuple[Tree, Tree]:
        with attending(attend := WithPast(past)):
            y = self.part(params, x, batch)
        if past is not None and len(past) != len(attend.carry):
            raise Error("A block ran other attention layers for a microbatch than for its parent. Use fp.from_module.")
        return y, tuple(attend.carry)


def _join(join_parts: Callable[[Sequence[Fn]], Joined | None], fns: Sequence[Fn]) -> Joined | None:
    """Joined parts keep their copy of the model from call to call. A block whose carry is in use comes alone."""
    if not all(type(fn) is CarryingPart for fn in fns):
        return None
    if not (parts := join_parts([fn.part for fn in fns if type(fn) is CarryingPart])):
        return None

    def joined(begin: Callable[[int], None], params: Tree, x: Tree, batch: Tree, states: Tree) -> tuple[Tree, Tree]:
        call = CarryCall(CarryingPart(lambda params, x, batch: parts(begin, params, x, batch, states)[0]), x)
        return call.output(call(params, call.activation, batch)), states

    return joined
