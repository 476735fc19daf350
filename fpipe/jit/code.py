"""Turns operations into a Python function that calls torch directly and drops each value at its last use."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.jit.graph import RESHAPES, Op, TracedTensor, aten, each
from fpipe.vjp.sums import GradAccumulator

# Empties its list of inputs, so that it alone holds them.
Compiled = Callable[[list[Any], GradAccumulator | None], list[Any]]


def render(
    ops: Sequence[Op], inputs: Sequence[TracedTensor], results: Sequence[TracedTensor | None], *, direct: bool
) -> Compiled:
    """With `direct`, the code is for running as it is; without, it keeps to `torch.ops`, for a compiler to read."""
    names: dict[TracedTensor, str] = {}
    constants: dict[str, Any] = {"bare": internals.below_autograd}

    def show(x: Any) -> str:
        if type(x) is TracedTensor:
            return names.setdefault(x, f"v{len(names)}")
        if isinstance(x, list | tuple):
            return f"({''.join(show(item) + ', ' for item in x)})"
        if x is None or type(x) in (bool, int):
            return repr(x)
        constants[name := f"c{len(constants)}"] = x
        return name

    def assigned(x: Any) -> str:
        return f"[{', '.join(map(assigned, x))}]" if isinstance(x, list | tuple) else "_" if x is None else show(x)

    last = {value: op for op in ops for value in op.reads + op.makes}
    kept = set(results)
    lines = []
    for op in ops:
        args = op.args
        if op.target in RESHAPES and args[1] and not args[0].root.writes:
            # Not `view`, since a kernel may lay out its result otherwise than its fake does.
            callee, args = f"{show(args[0])}.reshape", args[1]
        else:
            callee = f"sums.{op.target}" if type(op.target) is str else show(_direct(op) if direct else op.target)
        arguments = [*map(show, args), *(f"{name}={show(x)}" for name, x in op.kwargs.items())]
        lines.append(f"{assigned(op.outs)} = {callee}({', '.join(arguments)}); _ = None")
        if dead := [show(x) for x in dict.fromkeys(op.reads + op.makes) if last[x] is op and x not in kept]:
            lines.append(f"del {', '.join(dead)}")
    lines.append(f"return [{', '.join(map(show, results))}]")
    # A trace has been through autograd and autocast. Going round them saves a third of a small operation's time.
    source = f"def part(inputs, sums):\n {assigned([x if x in names else None for x in inputs])} = inputs\n"
    source += " inputs.clear(); _ = None\n with bare():" if direct else " if True:"
    exec(compile(source + "".join(f"\n  {line}" for line in lines), "<fpipe jit>", "exec"), constants)
    return constants.pop("part")  # type: ignore[no-any-return]


def _direct(op: Op) -> Any:
    """The quickest callable for an operation. Torch's generated bindings beat `torch.ops` by microseconds."""
    if op.target is aten.mkldnn_rnn_layer.default:
        return torch.enable_grad()(op.target)  # or it leaves out the workspace that its backward needs
    if getattr(op.target, "namespace", None) != "aten":
        return op.target
    args, kwargs = each(TracedTensor, _stand_in, (op.args, op.kwargs))
    for home in internals.BINDINGS:
        if binding := getattr(home, op.target.overloadpacket.__name__, None):
            with suppress(Exception), internals.below_autograd(), _Probe() as probe:  # type: ignore[no-untyped-call]
                binding(*args, **kwargs)
            # A binding may fill in other defaults than the operation's: `mse_loss` does.
            if probe.reached == _call(op.target, args, kwargs):
                return binding
    return internals.unwrapped(op.target)


def _stand_in(value: TracedTensor) -> Tensor:
    return torch.empty(value.like.shape, dtype=value.like.dtype, device="meta")


def _call(target: Any, args: Any, kwargs: Any) -> tuple[Any, str]:
    return target, repr(each(Tensor, id, (list(args), sorted(kwargs.items()))))


class _Probe(internals.DispatchMode):
    """Finds which operation a call leads to, with which arguments, and stops it there."""

    reached: tuple[Any, str] | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reached = _call(func, args, kwargs or {})
        raise InterruptedError
