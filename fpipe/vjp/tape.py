"""The eager engine: one forward under autograd, and its backward in two halves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fpipe.core import internals
from fpipe.core.packets import Packet, pack
from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.vjp.products import DeferrableProduct, GraphSurvey, Node, Product, product, settle, survey
from fpipe.vjp.sums import GradAccumulator

Cotangents = Sequence[Tensor | None]  # one for each of a packet's `wanted`; None is zero
WeightPass = Callable[[GradAccumulator], None]
InputPass = Callable[[Cotangents, GradAccumulator], tuple[Cotangents, WeightPass]]

_LONG_GRAPH = 500  # nodes
_UNOBSERVED: AbstractContextManager[Mapping[int, Tensor | None]] = nullcontext(MappingProxyType({}))


class _Enter(torch.autograd.Function):
    """Makes inputs differentiable without making them leaves: they may change in place, and no node holds them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[None, None]:
        ctx.cotangents = cotangents
        return None, None


class Tape(NamedTuple):
    """A recorded forward. It holds the graph, and neither the inputs nor the outputs."""

    nodes: list[Node]  # of a long graph, once it has been walked; first, since a tuple lets go of its last field first
    roots: tuple[GradientEdge, ...]
    entry: Node
    inputs: int
    leaves: Mapping[int, Tensor]
    hooked: bool
    strict: bool  # whether a captured `nn.Parameter` is a mistake

    def survey(self, roots: Sequence[GradientEdge]) -> GraphSurvey:
        found = survey([root.node for root in roots], self.entry, self.leaves)
        if len(found.nodes) > max(_LONG_GRAPH, len(self.nodes)):
            # A node that Python has seen frees the nodes behind it recursively, which would overflow the stack. This
            # list holds them, and lets go of the latest first.
            self.nodes[:] = sorted(found.nodes, key=internals.sequence_number)
        if self.strict and (captured := [x for x in found.foreign if isinstance(x, torch.nn.Parameter)]):
            raise Error(
                f"A stage captures an nn.Parameter of shape {tuple(captured[0].shape)}, which would get no gradient. "
                "To train it, name it in the stage's params or use fp.from_module. Else set requires_grad_(False)."
            )
        return found

    def pull(
        self, dy: Cotangents, sums: GradAccumulator, *, retain: bool = False, defer: bool = True
    ) -> tuple[Cotangents, WeightPass]:
        """The input pass. Cheap and opaque weight gradients go into `sums` now.

        The products wait for the weight pass that is returned, unless `defer` is False.
        """
        roots = [root for root, cotangent in zip(self.roots, dy, strict=True) if cotangent is not None]
        cotangents = [cotangent for cotangent in dy if cotangent is not None]
        candidates, early, foreign, reaches_input, reentrant, _ = self.survey(roots)
        with without_autocast():
            if reentrant:
                return self._pull_whole(roots, cotangents, sums, retain), nothing_left
            if not defer:
                candidates, early = settle(
                    candidates, {id(x): x for x in early + [x for candidate in candidates for x in candidate.leaves]}
                )
            elif self.hooked:
                candidates, early = settle(candidates, {id(x): x for x in early + _behind_node_hooks(candidates)})
            products = [product(candidate, self.hooked) for candidate in candidates]
            versions = [internals.version(job.other) for job in products]
            inputs = [GradientEdge(self.entry, index) for index in range(self.inputs)] if reaches_input else []
            targets = [*early, *inputs, *[GradientEdge(candidate.node, 0) for candidate in candidates]]
            targets += foreign  # A function that hides its parameters may hang on such a leaf alone, and must run.
            with _observed(candidates) if self.hooked else _UNOBSERVED as hooked:
                grads = internals.grad(roots, cotangents, targets, retain) if targets else ()
            sums.add(early, grads[: len(early)])
            _collect(self.leaves.values(), sums)
        first = len(early) + len(inputs)
        jobs = [
            (job, cotangent, versions[index] + internals.version(cotangent))
            for index, job in enumerate(products)
            if (cotangent := hooked.get(index, grads[first + index])) is not None
        ]
        dx = grads[len(early) : first] if reaches_input else (None,) * self.inputs
        return dx, partial(_weight_pass, jobs, retain)

    def _pull_whole(
        self, roots: list[GradientEdge], dy: list[Tensor], sums: GradAccumulator, retain: bool
    ) -> Cotangents:
        """A reentrant checkpoint hides its parameters from the graph, and works only under `backward`."""
        torch.autograd.backward(roots, dy, retain_graph=retain)
        _collect(self.leaves.values(), sums)
        dx: Cotangents = self.entry.__dict__.pop("cotangents", (None,) * self.inputs) if self.inputs else ()
        return dx


def record(
    fn: Callable[[Tree], Tree], leaves: Mapping[int, Tensor], x: Packet, strict: bool = False
) -> tuple[Packet, Tape]:
    """Run `fn(x)`. `leaves` has, by id, the private leaf tensors that `fn` reads and that get gradients."""
    entry = None
    if x.wanted:
        tensors = list(x.tensors)
        entered = _Enter.apply(torch.empty(0, requires_grad=True), [tensors[index] for index in x.wanted])  # type: ignore[no-untyped-call]
        for index, tensor in zip(x.wanted, entered, strict=True):
            tensors[index] = tensor
        x, entry = x._replace(tensors=tuple(tensors)), entered[0].grad_fn
    hooks = internals.hooks_registered()
    y = call(fn, x)
    roots = tuple([get_gradient_edge(y.tensors[index]) for index in y.wanted])
    return y.detached(), Tape([], roots, entry, len(x.wanted), leaves, internals.hooks_registered() != hooks, strict)


def call(fn: Callable[[Tree], Tree], x: Packet) -> Packet:
    """Run `fn(x)`, and refuse a change to one input that should have shown in another."""
    versions = [internals.version(x.tensors[index]) for index in x.aliased]
    y = fn(x.tree())
    for index, version in zip(x.aliased, versions, strict=True):
        if internals.version(x.tensors[index]) != version:
            raise Error(
                f"A stage changed its input {x.path(index)!r} in place, and another entry of the activation is a "
                "view of the same memory. Views do not stay linked between stages: clone the entry first."
            )
    return pack(y, x)


def nothing_left(sums: GradAccumulator, retain: bool = False) -> None:
    """The weight pass of a backward that has no products waiting."""


def without_autocast() -> AbstractContextManager[Any]:
    """Backward passes run outside autocast, also when it surrounds the whole step."""
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        return nullcontext()
    stack = ExitStack()
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _collect(leaves: Iterable[Tensor], sums: GradAccumulator) -> None:
    """Take what a `backward` call has left in the leaves, such as one within a reversible layer's own backward."""
    for leaf in leaves:
        if leaf.grad is not None:
            sums.add((leaf,), (leaf.grad,))
            leaf.grad = None


def _weight_pass(
    jobs: list[tuple[Product, Tensor, int]], shared: bool, sums: GradAccumulator, retain: bool = False
) -> None:
    """`shared` says that the graph was retained, so another input pass may need the weights' part of it."""
    jobs = list(jobs) if retain else jobs
    roots, cotangents = [], []
    leaves: dict[int, Tensor] = {}
    with without_autocast():
        while jobs:
            job, cotangent, version = jobs.pop()
            if internals.version(job.other) + internals.version(cotangent) != version:
                raise Error(
                    "A tensor that the weight gradient needs was changed in place during or after the input gradient. "
                    "Change a clone."
                )
            if (grad := job.compute(job.other, cotangent, sums)) is not None:
                roots.append(job.edge)
                cotangents.append(grad)
                leaves |= {id(leaf): leaf for leaf in job.leaves}
        if roots:
            sums.add(leaves.values(), internals.grad(roots, cotangents, list(leaves.values()), shared or retain))


@contextmanager
def _observed(candidates: list[DeferrableProduct]) -> Iterator[Mapping[int, Tensor | None]]:
    """The engine reports a cotangent as it was before the tensor's hooks ran, so look again after them."""
    seen: dict[int, Tensor | None] = {}
    with ExitStack() as stack:
        for index, candidate in enumerate(candidates):
            stack.enter_context(
                candidate.node.register_prehook(lambda grads, index=index: seen.update({index: grads[0]}))
            )
        yield seen


def _behind_node_hooks(candidates: list[DeferrableProduct]) -> list[Tensor]:
    """A hook on a product's own node may change the weight's gradient, which the node must then compute itself."""
    leaves: list[Tensor] = []
    for candidate in candidates:
        with candidate.node.register_hook(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                leaves += candidate.leaves
    return leaves
