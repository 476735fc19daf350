"""`torch.func.vjp` in two halves."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from fpipe.core.leaves import differentiable
from fpipe.core.packets import Packet, Ref, pack
from fpipe.core.trees import Structure, Tree, flatten
from fpipe.errors import Error
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, WeightPass, record


class WeightVjp(Protocol):
    def __call__(self, *, into: Tree = None, retain_graph: bool = False) -> Tree: ...


class InputVjp(Protocol):
    def __call__(self, dy: Tree, *, retain_graph: bool = False) -> tuple[Tree, WeightVjp]: ...


def split_vjp(
    fn: Callable[[Tree, Tree], Tree], params: Tree, x: Tree, *, retain_graph: bool = False
) -> tuple[Tree, InputVjp]:
    """Compute `y = fn(params, x)`, and return it with the first half of its backward.

    `dx, weight_vjp = input_vjp(dy)` gives the input's gradient, and leaves the weights' matrix products to
    `dparams = weight_vjp()`. `weight_vjp(into=tree)` adds to `tree` in place instead, and returns it. Leaves that
    cannot be differentiated get None, and None in `dy` means zero.

    Args:
        fn: A function of two pytrees, which returns a pytree.
        params: The weights. They are not changed, and no `.grad` is set.
        x: The input.
        retain_graph: Whether the two closures may be called more than once. Each also takes this option itself.

    Returns:
        `y` and `input_vjp`.

    Example:
        >>> w, x = torch.tensor([[3.0], [4.0]]), torch.tensor([[1.0, 2.0]])
        >>> y, input_vjp = split_vjp(lambda w, x: x @ w, w, x)
        >>> dx, weight_vjp = input_vjp(torch.ones_like(y))
        >>> dx.tolist(), weight_vjp().tolist()
        ([[3.0, 4.0]], [[1.0], [2.0]])
    """
    given, structure = flatten(params)
    leaves = [leaf.detach().requires_grad_() if differentiable(leaf) else leaf for leaf in given]
    inputs, x_structure = flatten(x)
    places = [index for index, leaf in enumerate(inputs) if differentiable(leaf)]

    def run(entered: tuple[Tensor, ...]) -> Tree:
        replaced = dict(zip(places, entered, strict=True))
        whole = [replaced.get(index, leaf) for index, leaf in enumerate(inputs)]
        return fn(structure.unflatten(leaves), x_structure.unflatten(whole))

    packet = pack(tuple([inputs[index].detach() for index in places]))._replace(wanted=tuple(range(len(places))))
    trained = {id(leaf): leaf for leaf in leaves if differentiable(leaf)}
    with torch.enable_grad():
        y, tape = record(run, trained, packet)
    held, keep = [tape], retain_graph
    blank = [(leaf.shape, leaf.dtype, leaf.device) if differentiable(leaf) else None for leaf in inputs]
    outline, shapes = y._replace(tensors=()), [tensor.shape for tensor in y.tensors]

    def input_vjp(dy: Tree, *, retain_graph: bool = False) -> tuple[Tree, WeightVjp]:
        retain = keep or retain_graph
        cotangents, early = _cotangents(dy, outline, shapes), GradAccumulator()
        with torch.no_grad():
            dx, weight_pass = _take(held, retain, "input_vjp").pull(cotangents, early, retain=retain)
        found = dict(zip(places, dx, strict=True))
        grads = [
            like and (torch.zeros(like[0], dtype=like[1], device=like[2]) if found[index] is None else found[index])
            for index, like in enumerate(blank)
        ]
        return x_structure.unflatten(grads), _weight_vjp([(early, weight_pass)], leaves, structure, keep)

    return y.tree(), input_vjp


def _weight_vjp(
    held: list[tuple[GradAccumulator, WeightPass]], leaves: list[Any], structure: Structure, keep: bool
) -> WeightVjp:
    def weight_vjp(*, into: Tree = None, retain_graph: bool = False) -> Tree:
        sums = GradAccumulator(() if into is None else _targets(into, leaves, structure))
        retain = keep or retain_graph
        early, weight_pass = _take(held, retain, "weight_vjp")
        with torch.no_grad():
            sums.merge(early, owned=not retain)
            weight_pass(sums, retain)
            if into is not None:
                return into
            return structure.unflatten([sums.pop(x).to(x.dtype) if differentiable(x) else None for x in leaves])

    return weight_vjp


def _take(held: list[Any], retain: bool, name: str) -> Any:
    if not held:
        raise Error(f"{name} has been called already, and has freed what it held. Pass retain_graph=True to keep it.")
    return held[0] if retain else held.pop()


def _targets(into: Tree, leaves: list[Any], structure: Structure) -> list[tuple[Tensor, Tensor]]:
    totals, found = flatten(into)
    if found != structure:
        raise Error(f"`into` has the leaves {found.paths()}, and the parameters have {structure.paths()}.")
    for index, (leaf, total) in enumerate(zip(leaves, totals, strict=True)):
        if differentiable(leaf) and not (differentiable(total) and total.shape == leaf.shape):
            raise Error(f"`into` needs a floating tensor of shape {tuple(leaf.shape)} at {structure.paths()[index]!r}.")
    return [(leaf, total) for leaf, total in zip(leaves, totals, strict=True) if differentiable(leaf)]


def _cotangents(dy: Tree, y: Packet, shapes: list[torch.Size]) -> Cotangents:
    """One cotangent for each distinct output: the sum over the places where it stands."""
    given, structure = flatten(dy)
    refs, expected = (y.form.leaves, y.form.structure) if y.form else ((Ref(0),), flatten(None)[1])
    if structure != expected:
        raise Error(f"The cotangent has the leaves {structure.paths()}, and the output has {expected.paths()}.")
    totals: dict[int, Tensor] = {}
    for index, (ref, cotangent) in enumerate(zip(refs, given, strict=True)):
        if type(ref) is Ref and ref.place in y.wanted and cotangent is not None:
            if not isinstance(cotangent, Tensor) or cotangent.shape != shapes[ref.place]:
                path = structure.paths()[index]
                raise Error(f"The cotangent{path and f' at {path!r}'} must have the shape {tuple(shapes[ref.place])}.")
            totals[ref.place] = totals[ref.place] + cotangent if ref.place in totals else cotangent
    return [totals.get(index) for index in y.wanted]
