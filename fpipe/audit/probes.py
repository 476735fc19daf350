"""Finds out what a backward with code of the user's does, by running it on made-up cotangents."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpipe.core import internals, keys
from fpipe.core.fingerprints import any_differs, any_true, fingerprint, tolerance
from fpipe.core.functions import LinearFunction
from fpipe.core.leaves import wide
from fpipe.core.packets import Packet
from fpipe.errors import Error
from fpipe.vjp.graphs import GraphSurvey
from fpipe.vjp.segments import MicrobatchContext
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, Tape


class Conduct(NamedTuple):
    """What a backward does that one made of torch's operators does not."""

    nonlinear: bool = False  # a multiple of its cotangent does not give that multiple of its gradients
    draws: bool = False
    overwrites_outputs: bool = False  # or their cotangents; a neighbouring stage's W may still need either
    overwrites_operands: bool = False  # of its own products, which then cannot wait for W

    def __or__(self, other: "Conduct") -> "Conduct":
        return Conduct(*map(max, self, other))


UNKNOWN = Conduct(True, True, True, True)


def custom_code(tape: Tape, survey: GraphSurvey) -> set[Hashable]:
    """Names for the code in a graph that is not torch's own."""
    found: set[Hashable] = {"hooks"} if tape.hooked else set()
    for node in survey.nodes:
        if _is_custom(node):
            function = internals.function_of(node)
            found.add((function.__module__, function.__qualname__))
        elif type(node).__name__ == "CppFunction" and "CppNode" in node.name():
            found.add(node.name())
    return found


def is_opaque(code: Hashable) -> bool:
    """Whether this name is of code whose calls no mode sees: compiled, in C++, a custom operator or a checkpoint."""
    return code[0].startswith("torch.") if isinstance(code, tuple) else "CppNode" in str(code)


def _is_custom(node: Any) -> bool:
    function = internals.function_of(node)
    return not (function is None or issubclass(function, LinearFunction) or internals.is_torchs_linear(function))


class _ProbeResult(NamedTuple):
    gradients: list[Tensor]  # their fingerprints
    conduct: Conduct


def probe(
    forward: Callable[[], tuple[Packet, Tape]],
    watching: Callable[[], AbstractContextManager[Any]],
    y: Packet,
    context: MicrobatchContext,
    dtypes: set[torch.dtype],
) -> Conduct:
    """Run `forward`, whose result is like `y`, and its backward four times. Each backward runs within `watching`.

    Scaling by a power of two is exact. The scales are far apart, so that they fall on both sides of any threshold.
    """
    small, large = (2.0**-4, 2.0**2) if torch.float16 in dtypes else (2.0**-24, 2.0**24)

    def trial(scale: float, defer: bool) -> _ProbeResult:
        outputs, tape = forward()
        dy, sums = [cotangent * scale for cotangent in cotangents], GradAccumulator()
        neighbours = [*outputs.tensors, *dy]
        context.seed(0, "probe")
        before, states = list(map(fingerprint, neighbours)), _states(context)
        attached = _attached_losses(tape, scale)
        with watching():
            dx, weight_pass = tape.pull(dy, sums, defer=defer)
            try:
                weight_pass(sums)
            except Error:
                return _ProbeResult([], Conduct(overwrites_operands=True))
        conduct = Conduct(nonlinear=any_true(attached), draws=_states(context) != states)
        conduct |= Conduct(overwrites_outputs=any_differs(before, list(map(fingerprint, neighbours)), 0))
        return _ProbeResult([found / (scale or 1) for found in _fingerprints(tape, dx, sums)], conduct)

    try:
        cotangents = [_cotangent(y.tensors[index]) for index in y.wanted]
        split, whole, less, none = trial(large, True), trial(large, False), trial(small, False), trial(0, False)
    except Error:
        raise
    except Exception:  # Such code may refuse these cotangents. If it has a fault, the real backward will raise it.
        return UNKNOWN
    from_nothing = none.conduct.nonlinear or any_true(found.any() for found in none.gradients)
    return whole.conduct | Conduct(
        nonlinear=from_nothing or gradients_differ(whole.gradients, less.gradients, dtypes),
        overwrites_operands=split.conduct.overwrites_operands
        or gradients_differ(whole.gradients, split.gradients, dtypes),
    )


def gradients(y: Packet, tape: Tape, context: MicrobatchContext) -> list[Tensor]:
    """The fingerprints of a backward from made-up cotangents."""
    context.seed(0, "probe")
    sums = GradAccumulator()
    dx, _ = tape.pull([_cotangent(y.tensors[index]) for index in y.wanted], sums, defer=False)
    return _fingerprints(tape, dx, sums)


def _fingerprints(tape: Tape, dx: Cotangents, sums: GradAccumulator) -> list[Tensor]:
    return [fingerprint(gradient) for gradient in (*dx, *map(sums.pop, tape.leaves.values()))]


def _attached_losses(tape: Tape, scale: float) -> list[Tensor]:
    """Flags that the backward fills in: whether a function attaches a loss, even one whose weight is 0 for now.

    It does if it makes gradients from zeros, or gives a computed scalar none of a cotangent that is not zero.
    """
    flags: list[Tensor] = []

    def look(is_computed: list[bool], gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        with internals.outside_transforms():
            given = [fingerprint(cotangent).any() for cotangent in cotangents if cotangent is not None]
            for computed, gradient in zip(is_computed, gradients, strict=True):
                if gradient is not None and not scale:
                    flags.append(fingerprint(gradient).any())
                elif gradient is not None and computed and gradient.numel() == 1 and given:
                    flags.append(given[0] & ~fingerprint(gradient).any())

    for node in tape.survey(tape.roots).nodes:
        if _is_custom(node):
            is_computed = [bool(child and child.next_functions) for child, _ in node.next_functions]
            node.register_hook(partial(look, is_computed))
    return flags


def _cotangent(output: Tensor) -> Tensor:
    """Values that look random, and draw from no generator."""
    if not output.ndim:
        return torch.ones_like(output)
    magnitude = output.abs()
    return (magnitude.to(wide(magnitude.dtype)) * 997).nan_to_num(0, 0).cos().to(output.dtype)


def _states(context: MicrobatchContext) -> dict[int, Any]:
    return keys.states_of([*context.generators, *keys.python_generators()])


def gradients_differ(first: Sequence[Tensor], second: Sequence[Tensor], dtypes: set[torch.dtype]) -> bool:
    """A gradient that should be zero is all rounding error, so each may be off by the last digits of the largest."""
    relative = tolerance(dtypes)
    largest = max((float(found.abs().max()) for found in first if len(found)), default=0)
    return any_differs(first, second, relative, relative * 1e-3 * largest)
