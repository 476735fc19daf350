"""The eager engine: one forward under autograd, and its backward, whole or in two halves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fpipe.core import internals
from fpipe.core.functions import LinearFunction
from fpipe.core.packets import Packet, pack
from fpipe.core.trees import Tree
from fpipe.errors import Error
from fpipe.vjp.graphs import GraphSurvey, Node, survey
from fpipe.vjp.products import Product, divide, large_product, product
from fpipe.vjp.sums import GradAccumulator, take_back

Cotangents = Sequence[Tensor | None]  # one for each of a packet's `wanted`; None is zero
WeightPass = Callable[[GradAccumulator], None]
InputPass = Callable[[Cotangents, GradAccumulator], tuple[Cotangents, WeightPass]]
# The graphs that B need not walk again, by their sizes and numbers of roots. Each has its leaves' nodes, which autograd
# would otherwise make anew in every forward.
PlainGraphs = dict[tuple[int, int], list[Node]]

_LONG_GRAPH = 500  # nodes


class _Enter(LinearFunction):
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
    size: int  # how many nodes the forward made
    hooked: bool
    strict: bool  # whether a captured `nn.Parameter` is a mistake
    plain: PlainGraphs

    def survey(self, roots: Sequence[GradientEdge]) -> GraphSurvey:
        found = survey([root.node for root in roots], self.entry, self.leaves, self.hooked)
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
        if not roots:
            return (None,) * self.inputs, nothing_left
        with without_autocast():
            if defer:
                return self._split(roots, cotangents, sums, retain)
            return self._whole(roots, cotangents, sums, retain), nothing_left

    def _split(
        self, roots: list[GradientEdge], dy: list[Tensor], sums: GradAccumulator, retain: bool
    ) -> tuple[Cotangents, WeightPass]:
        """I: the engine skips the products' weights, and reports their cotangents, which are kept for W."""
        found = self.survey(roots)
        if found.reentrant:  # It hides its parameters from the graph, and works only under `backward`.
            internals.backward(roots, dy, (), retain)
            _collect(self.leaves.values(), sums)
            return self._input_cotangents(), nothing_left
        leaves, jobs = divide(found, partial(product, found, self.hooked))
        _offer_sums(found, sums)
        versions = [internals.version(job.held) for job in jobs.values()]
        targets = self._targets(found, jobs, leaves)
        seen: dict[Node, Tensor | None] = {}
        # The engine reports a cotangent as it was before the tensor's hooks ran, so look again after them.
        with _prehooks(jobs, seen.__setitem__) if self.hooked else nullcontext():
            grads = internals.grad(roots, dy, targets, retain) if targets else ()
        middle = len(jobs) + len(leaves)
        sums.add(leaves, grads[len(jobs) : middle])
        _collect(self.leaves.values(), sums)
        waiting = [
            (job, cotangent, version + internals.version(cotangent))
            for (node, job), reported, version in zip(jobs.items(), grads, versions, strict=False)
            if (cotangent := seen.get(node, reported)) is not None
        ]
        dx = grads[middle : middle + self.inputs] if found.division.inputs else (None,) * self.inputs
        return dx, partial(_weight_pass, waiting, retain)

    def _whole(self, roots: list[GradientEdge], dy: list[Tensor], sums: GradAccumulator, retain: bool) -> Cotangents:
        """B: autograd's own backward, which is right for any graph. So a walk is needed only for checks and gains."""
        if (key := (self.size, len(roots))) in self.plain:
            if self._accumulate(roots, dy, (), sums, retain) < len(self.leaves):
                self.survey(roots)  # A captured parameter may have taken a leaf's place.
            return self._input_cotangents()
        found = self.survey(roots)
        leaves, jobs = ([], {}) if self.hooked or found.reentrant else divide(found, partial(large_product, found))
        _offer_sums(found, sums)
        if not found.division.adders and not jobs:
            self.plain[key] = [found.nodes[place] for place in found.leaves]
        targets = self._targets(found, jobs, leaves) if jobs else ()
        with _prehooks(jobs, lambda node, cotangent: jobs.pop(node).gradient(cotangent, sums)):
            self._accumulate(roots, dy, targets, sums, retain)
        return self._input_cotangents()

    def _accumulate(
        self, roots: list[GradientEdge], dy: list[Tensor], targets: Sequence[Any], sums: GradAccumulator, retain: bool
    ) -> int:
        """Run the engine into the sums, and count the leaves that it has reached."""
        loans = sums.lend(self.leaves.values())
        try:
            internals.backward(roots, dy, targets, retain)
        finally:
            reached = take_back(loans) + _collect(self.leaves.values(), sums)
        return reached

    def _targets(self, found: GraphSurvey, products: Iterable[Node], leaves: list[Tensor]) -> list[Any]:
        """A function that hides its parameters may hang on a foreign leaf alone, and must run."""
        inputs = [GradientEdge(self.entry, index) for index in range(self.inputs)] if found.division.inputs else []
        return [*[GradientEdge(node, 0) for node in products], *leaves, *inputs, *found.foreign]

    def _input_cotangents(self) -> Cotangents:
        dx: Cotangents = self.entry.__dict__.pop("cotangents", (None,) * self.inputs) if self.inputs else ()
        return dx


def record(
    fn: Callable[[Tree], Tree],
    leaves: Mapping[int, Tensor],
    x: Packet,
    plain: PlainGraphs | None = None,
    strict: bool = False,
) -> tuple[Packet, Tape]:
    """Run `fn(x)`. `leaves` has, by id, the private leaf tensors that `fn` reads and that get gradients.

    The tapes of one function in one step share `plain`.
    """
    entry = None
    if x.wanted:
        tensors = list(x.tensors)
        entered = _Enter.apply(torch.empty(0, requires_grad=True), [tensors[index] for index in x.wanted])  # type: ignore[no-untyped-call]
        for index, tensor in zip(x.wanted, entered, strict=True):
            tensors[index] = tensor
        x, entry = x._replace(tensors=tuple(tensors)), entered[0].grad_fn
    nodes, hooks = internals.nodes_made(), internals.hooks_registered()
    y = call(fn, x)
    size, hooked = internals.nodes_made() - nodes, internals.hooks_registered() != hooks
    roots = tuple([get_gradient_edge(y.tensors[index]) for index in y.wanted])
    plain = {} if plain is None else plain
    return y.detached(), Tape([], roots, entry, len(x.wanted), leaves, size, hooked, strict, plain)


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


def _offer_sums(found: GraphSurvey, sums: GradAccumulator) -> None:
    """See `AddsToSum`."""
    for node in map(found.nodes.__getitem__, found.division.adders):
        node.offer = sums, node.next_functions[0][0].variable


def _collect(leaves: Iterable[Tensor], sums: GradAccumulator) -> int:
    """Take and count what a `backward` call has left in the leaves, such as one in a reversible layer's backward."""
    if reached := [leaf for leaf in leaves if leaf.grad is not None]:
        sums.add(reached, _taken(reached))
    return len(reached)


def _taken(leaves: list[Tensor]) -> Iterator[Tensor | None]:
    """One by one, so that a gradient that starts a sum is freed before the next is copied."""
    for leaf in leaves:
        grad, leaf.grad = leaf.grad, None
        yield grad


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
            if internals.version(job.held) + internals.version(cotangent) != version:
                raise Error(
                    "A tensor that the weight gradient needs was changed in place during or after the input gradient. "
                    "Change a clone."
                )
            if (grad := job.gradient(cotangent, sums)) is not None:
                roots.append(job.edge)
                cotangents.append(grad)
                leaves |= {id(leaf): leaf for leaf in job.leaves}
        if roots:
            sums.add(leaves.values(), internals.grad(roots, cotangents, list(leaves.values()), shared or retain))


@contextmanager
def _prehooks(nodes: Iterable[Node], hook: Callable[[Node, Tensor], object]) -> Iterator[None]:
    """Within the block, `hook` gets each node and its cotangent just before the engine runs it."""

    def prehook(node: Node, cotangents: Sequence[Tensor | None]) -> None:
        if cotangents[0] is not None:
            hook(node, cotangents[0])

    handles = [node.register_prehook(partial(prehook, node)) for node in nodes]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
