"""Makes a function with a pullback of its own a node for autograd and `torch.func`. Under vmap, it runs in a loop."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpipe.core import internals
from fpipe.core.leaves import data_of, has_data, with_data
from fpipe.core.packets import Form, Ref
from fpipe.core.trees import Tree, flatten, tree_map
from fpipe.errors import Error

# Takes a cotangent or None for each tensor of the value, and the position under vmap. Returns tensors of the
# arguments, each with its gradient.
Pullback = Callable[[Sequence[Tensor | None], str], Iterable[tuple[Tensor, Tensor]]]


class Evaluation(NamedTuple):
    value: Tree
    aux: Tree  # not differentiated
    pullback: Pullback | None  # None if the value is a constant


def custom_vjp(name: str, rule: Callable[..., Evaluation], *args: Tree) -> tuple[Tree, Tree]:
    """The value and the aux of `rule(position under vmap, *args)`.

    Even under `torch.func`, the rule gets plain tensors. They require grad if anything differentiates by them.
    """
    form, tensors = _split(args)
    function = _CustomVjp(name, rule, form, [internals.differentiated(x) is not None for x in tensors])
    anchor = torch.empty(0, requires_grad=True)  # so that `backward` works on a rank that has nothing to train
    _, *outputs = _ForwardNode.apply(function, "", anchor, *tensors)  # type: ignore[no-untyped-call]
    assert function.results is not None
    value, aux = _joined(function.results, outputs)
    return value, aux


def first_order(grads: Tree, sources: Sequence[Tensor]) -> Tree:
    """`grads`, which depend on `sources`, such that a derivative through them is refused rather than zero."""
    return _refusing(_FirstOrder.apply, grads, sources)


def without_derivative(tree: Tree, sources: Sequence[Tensor]) -> Tree:
    """As `first_order`, for a norm or a gathered tree."""
    return _refusing(_NoDerivative.apply, tree, sources)


def _refusing(apply: Callable[..., Sequence[Tensor]], tree: Tree, sources: Sequence[Tensor]) -> Tree:
    _free_updates(sources)
    form, tensors = _split(tree)
    return _joined(form, apply(lambda: tensors, *sources)) if tensors else tree


def _free_updates(sources: Sequence[Tensor]) -> None:
    """Free what was saved on the way from earlier gradients to `sources`, where a backward would be refused.

    An update outside `no_grad`, such as Adam's by hand, would otherwise keep the gradients of all steps.
    """
    mark = "follows from a pipeline's gradients"
    nodes: list[Any] = [source.grad_fn for source in sources]
    new = []
    while nodes:
        if (node := nodes.pop()) is not None and mark not in node.metadata:
            node.metadata[mark] = internals.function_of(node) is _FirstOrder
            nodes += [behind for behind, _ in node.next_functions]
            new.append(node)
    for node in sorted(new, key=internals.sequence_number):
        if any(behind and behind.metadata[mark] for behind, _ in node.next_functions):
            node.metadata[mark] = True
            internals.drop_saved(node, _FirstOrder.backward)


def release(grads: Iterable[Any]) -> None:
    """Undo `first_order`, in place, for leaves that have served. They would keep the old parameters alive."""
    for grad in map(data_of, grads):
        if isinstance(grad, Tensor) and grad.requires_grad and internals.function_of(grad.grad_fn) is _FirstOrder:
            grad.detach_()


def is_custom_vjp(node: Any) -> bool:
    return isinstance(getattr(node, "function", None), _CustomVjp)


def next_pullbacks(tree: Tree) -> Iterator[Pullback | None]:
    """Those of each `custom_vjp` that the gradient of the tree's tensors reaches before it meets any other."""
    nodes: list[Any] = [tensor.grad_fn for tensor in _split(tree)[1]]
    seen = {None, *nodes}
    while nodes:
        if (node := nodes.pop()) is None:
            continue
        if is_custom_vjp(node):
            yield from (pullback for pullback, _ in node.function.runs)
        else:
            nodes += (behind := {edge[0] for edge in node.next_functions} - seen)
            seen |= behind


def _split(tree: Tree) -> tuple[Form, list[Tensor]]:
    """A tree's distinct tensors, and the rest of it."""
    leaves, structure = flatten(tree)
    tensors = {id(data_of(leaf)): data_of(leaf) for leaf in leaves if has_data(leaf)}
    refs: dict[int, Any] = {key: Ref(place) for place, key in enumerate(tensors)}
    rest = [with_data(leaf, refs[id(data_of(leaf))]) if has_data(leaf) else leaf for leaf in leaves]
    return Form(structure, tuple(rest)), list(tensors.values())


def _joined(form: Form, tensors: Sequence[Tensor]) -> Tree:
    return form.structure.unflatten(
        [with_data(x, tensors[ref.place]) if type(ref := data_of(x)) is Ref else x for x in form.leaves]
    )


@dataclass
class _CustomVjp:
    """One call of `custom_vjp`. The rule runs once for each element of a vmap, and a ticket names each run."""

    name: str
    rule: Callable[..., Evaluation]
    arguments: Form
    differentiated: list[bool]  # for each tensor of the arguments
    results: Form | None = None
    values: int = 0  # how many tensors of the results get cotangents
    runs: list[tuple[Pullback | None, list[Tensor]]] = field(default_factory=list)  # by ticket, with their arguments

    def forward(self, position: str, given: Sequence[Tensor]) -> tuple[Tensor, ...]:
        pairs = zip(given, self.differentiated, strict=True)
        tensors = [x.detach().requires_grad_() if wanted and not x.requires_grad else x for x, wanted in pairs]
        value, aux, pullback = self.rule(position, *_joined(self.arguments, tensors))
        value, aux = tree_map(lambda x: with_data(x, data_of(x).detach()) if has_data(x) else x, (value, aux))
        form, outputs = _split((value, aux))
        first = self.results = self.results or form
        if first is not form and not (
            first.structure == form.structure and all(map(np.array_equal, first.leaves, form.leaves))
        ):
            raise Error(f"Under vmap, the results of {self.name} may differ only in their tensors. Use a loop.")
        self.values = len(_split(value)[1]) if pullback else 0
        self.runs.append((pullback, tensors))
        return torch.tensor(len(self.runs) - 1, dtype=torch.float32, device="cpu"), *outputs

    def backward(self, position: str, ticket: Tensor, cotangents: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        pullback, tensors = self.runs[int(ticket)]
        assert pullback is not None
        grads: dict[int, Tensor] = {}
        for tensor, grad in pullback(cotangents, position):
            grad = grad.to(tensor.device, tensor.dtype)
            grads[id(tensor)] = grads[id(tensor)] + grad if id(tensor) in grads else grad
        return tuple(grads.get(id(tensor)) for tensor in tensors)


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(make: Callable[[], Sequence[Tensor]], *sources: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(tensor.detach() for tensor in make())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grad_inputs: Any) -> Any:
        raise Error(
            "A pipeline has no second derivative, since it frees its graphs as it goes, and this backward passes "
            "through its gradients. To treat them as constants, detach them."
        )

    jvp = backward


class _NoDerivative(_FirstOrder):
    @staticmethod
    def backward(ctx: Any, *grad_inputs: Any) -> Any:
        raise Error(
            "This backward passes through pipe.global_norm or pipe.gather, which have no derivative, and a pipeline "
            "has no second derivative. Detach the result. To penalise the parameters, add a term for each of "
            "fp.tree.leaves(params) to the loss."
        )


class _BackwardNode(_FirstOrder):
    """The ticket is differentiable, so a second derivative by the function's arguments comes here."""

    @staticmethod
    def forward(  # type: ignore[override]
        function: _CustomVjp, position: str, ticket: Tensor, *cotangents: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        with internals.saved_tensor_hooks_allowed():
            return function.backward(position, ticket, cotangents)

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], *args: Any) -> Any:
        return _loop(_BackwardNode, info, dims, *args)


class _ForwardNode(torch.autograd.Function):
    @staticmethod
    def forward(function: _CustomVjp, position: str, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        with internals.saved_tensor_hooks_allowed():  # no transform sees the step's own graphs
            return function.forward(position, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function = inputs[0]
        ctx.mark_non_differentiable(*output[1 + ctx.function.values :])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[0])

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, _: None, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (ticket,), function = ctx.saved_tensors, ctx.function
        if not internals.graph_is_retained():
            del ctx.function  # or a loss that is kept for a log would keep the gradients
        return None, None, None, *_BackwardNode.apply(function, "", ticket, *cotangents[: function.values])  # type: ignore[no-untyped-call]

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise Error(f"{ctx.function.name} has no forward-mode derivative. Use torch.func.grad, vjp or jacrev.")

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], *args: Any) -> Any:
        return _loop(_ForwardNode, info, dims, *args)


def _loop(node: Any, info: Any, dims: Sequence[int | None], function: _CustomVjp, position: str, *args: Any) -> Any:
    """vmap's rule. Where it asks for the same random numbers, each element draws the same key."""
    if not (size := info.batch_size):
        raise Error(f"{function.name} cannot run under a vmap over no elements.")
    columns = [[x] * size if dim is None else x.unbind(dim) for x, dim in zip(args, dims[2:], strict=True)]
    rows = []
    for index, row in enumerate(zip(*columns, strict=True), 1):
        with torch.random.fork_rng([], enabled=info.randomness == "same" and index < size):
            rows.append(node.apply(function, f"{position}[{index} of {size}]", *row))
    outputs = tuple(None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True))
    return outputs, tuple(None if output is None else 0 for output in outputs)
