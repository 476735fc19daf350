"""The tensors from which a call's arguments were computed, and the check that each gets its whole gradient.

Every process has an autograd graph of its own. If several compute their arguments from copies of one tensor, each copy
gets only a part of the gradient.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from graphlib import TopologicalSorter
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from fpipe.core import dtensors, internals
from fpipe.core.cutting import Shared
from fpipe.core.leaves import HOLDERS, LAST_BITS, Shard, address_of, alike, data_of, local_of, mark, mark_of, sample
from fpipe.core.microbatches import Microbatches
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline.differentiable import is_custom_vjp
from fpipe.runtime.layout import TreeLayout
from fpipe.worlds.world import World

_Parts = tuple[tuple[int, int], ...]  # of the parameters: for each, its place and the start of its shard


class Source(NamedTuple):
    """A leaf of autograd's graph."""

    tensor: Tensor
    places: list[int]  # of the leaves that are computed from it


def sources_of(leaves: Mapping[int, Any], *, through_pipelines: bool = False) -> list[Source]:
    """Those of some leaves, given by place. By default, the result of a pipeline's call has none."""
    own: dict[int, Tensor] = {}
    reached: defaultdict[Any, int] = defaultdict(int)  # by node, or by the id of a source: a bit for each place
    for place, leaf in leaves.items():
        if isinstance(data := data_of(leaf), Tensor) and (tensor := internals.differentiated(data)) is not None:
            reached[tensor.grad_fn or id(tensor)] |= 1 << place
            if tensor.grad_fn is None:
                own[id(tensor)] = tensor
    graph = _graph([node for node in reached if node not in own], through_pipelines)
    for node in reversed(list(TopologicalSorter(graph).static_order())):
        for behind in graph.get(node, ()):
            if hasattr(behind, "variable"):
                own[id(behind.variable)] = behind.variable
                reached[id(behind.variable)] |= reached[node]
            else:
                reached[behind] |= reached[node]
    return [Source(debug_unwrap(tensor), _places(reached[key])) for key, tensor in own.items()]


def _graph(nodes: list[Any], through_pipelines: bool) -> dict[Any, list[Any]]:
    """These nodes of autograd's and all behind them, each with the next ones."""
    graph: dict[Any, list[Any]] = {}
    while nodes:
        if (node := nodes.pop()) not in graph and (through_pipelines or not is_custom_vjp(node)):
            graph[node] = [behind for behind, _ in node.next_functions if behind is not None]
            nodes += graph[node]
    return graph


def _places(bits: int) -> list[int]:
    places = []
    while bits:
        places.append(bits.bit_length() - 1)
        bits ^= 1 << places[-1]
    return places[::-1]


def mark_holders(leaves: Sequence[Any], holders: Sequence[Sequence[int]]) -> None:
    """Mark the leaves that were placed on some ranks, whose values other ranks can have only by chance."""
    for leaf, ranks in zip(leaves, holders, strict=True):
        mark(leaf, HOLDERS, tuple(ranks))


class _Sample(NamedTuple):
    """Of a source of parameters."""

    values: Hashable  # with its shape, and with its place in the job if a pipeline has placed it
    parts: _Parts


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    values: list[Any]
    is_telling: bool  # whether replicas that have the same values must mean one tensor


class SourceNews(NamedTuple):
    """What a process tells the others of its sources in every call."""

    of_params: bool = False  # whether they are unlike those of all earlier calls
    of_batch: _Weight | None = None


class CallSources(NamedTuple):
    """Those of one call, in this process."""

    news: SourceNews = SourceNews()
    form: int = 0  # a hash of the shapes and places of the parameters' sources
    samples: Callable[[], list[_Sample]] = list  # of those sources


class SourceCheck:
    """Processes cannot name a tensor to each other. So two sources count as copies if their values are the same."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._checked: set[int] = set()  # forms. Only a first call tells, since copies with other gradients then part.
        self._were_alike: set[tuple[int, ...]] = set()  # the shapes of weights before the batch

    def find(self, params: Tree, batch: Tree) -> CallSources:
        """It must be called outside any autograd function, where `torch.func`'s graph can still be seen."""
        if self._world.processes == 1:
            return CallSources()
        leaves = flatten(params)[0]
        computed = {place: leaf for place, leaf in enumerate(leaves) if _node(leaf) is not None}
        sources = sources_of(computed, through_pipelines=True)
        form = hash(tuple((tensor.shape, *places) for tensor, places in sources))
        weight = _largest_weight(batch) if self._world.replicas > 1 else None
        news = SourceNews(bool(sources) and form not in self._checked, weight)
        return CallSources(news, form, partial(self._samples, leaves))

    def check(self, own: CallSources, said: Sequence[SourceNews], layout: TreeLayout) -> None:
        """Raise, on all processes alike, if a source's copies would get different gradients."""
        if any(theirs.of_params for theirs in said):
            samples = self._world.exchange(own.samples(), "the sources of the parameters")
            if pair := min(_parted(samples, layout.frozen), default=None):
                first, second = (layout.paths[place] for place in pair)
                raise Error(
                    f"Processes compute {first!r} and {second!r} from tensors with the same values, and each would get "
                    "only its own process's part of the gradient. If they are one tensor, make it a parameter that all "
                    "these stages name, and compute the weights within them. If each process has its own, make the "
                    "whole tree first, and take them from pipe.shard."
                )
            self._checked.add(own.form)
        weights = [theirs.of_batch for theirs in said if theirs.of_batch]
        if len(weights) < len(said) or len({weight.shape for weight in weights}) > 1:
            return
        shape, values, is_telling = weights[0]
        if all(alike(values, weight.values, LAST_BITS) for weight in weights):
            self._were_alike |= {shape} if is_telling else set()
        elif shape in self._were_alike:
            raise Error(
                f"The batch is computed from a weight of shape {shape} that all replicas had alike, and that now "
                "differs between them. Each replica gives it only the gradient of its own rows. Pass the weights "
                "before the pipeline through pipe.replicated, which adds those up."
            )

    def _samples(self, leaves: Sequence[Any]) -> list[_Sample]:
        """Of the sources that other processes may have too."""
        by_place = dict(enumerate(leaves))
        casts = {place for place, leaf in by_place.items() if _is_cast(leaf)}
        # These are taken for the parameters themselves, whose gains and biases often begin alike.
        plain = {place for place, leaf in by_place.items() if _node(leaf) is None}
        plain |= casts if len(casts) > 1 else set()
        unsummed = {id(tensor) for tensor, _ in sources_of(by_place)}  # by `pipe.replicated`
        sources, samples = sources_of(by_place, through_pipelines=True), []
        with internals.outside_transforms(), torch.no_grad():
            for tensor, places in sources:
                holders = mark_of(tensor, HOLDERS) or ()
                is_own = len(holders) == 1 or (not holders and len(places) == 1 and places[0] in plain)
                if not is_own and _has_values(local := local_of(tensor)):
                    parts = [(place, _start(leaves[place]) if id(tensor) in unsummed else 0) for place in places]
                    placement = (holders, self._world.replica) if holders else ()
                    samples.append(_Sample((placement, tuple(local.shape), *sample(local)), tuple(parts)))
        return samples


def _parted(said: Sequence[Sequence[_Sample]], frozen: frozenset[int]) -> Iterator[tuple[int, int]]:
    """Pairs of parameters that two processes may compute from copies of one tensor."""
    uses: defaultdict[Hashable, defaultdict[int, set[_Parts]]] = defaultdict(lambda: defaultdict(set))
    for process, samples in enumerate(said):
        for values, parts in samples:
            if not frozen.issuperset(place for place, _ in parts):
                uses[values][process].add(parts)
    for by_process in uses.values():
        for ours, others in combinations(set(map(frozenset, by_process.values())), 2):
            if ours - others and others - ours:
                first, second = sorted([min(ours - others)[0][0], min(others - ours)[0][0]])
                yield first, second


def _largest_weight(batch: Tree) -> _Weight | None:
    """Of the batch's sources, apart from those with an entry for each example, such as an adversarial change."""
    parts = batch.parts if isinstance(batch, Microbatches) else batch
    outer = flatten(parts, lambda node: isinstance(node, Shared))[0]
    leaves = [(leaf, isinstance(node, Shared)) for node in outer for leaf in flatten(node)[0]]
    weights = []
    for tensor, places in sources_of({place: leaf for place, (leaf, _) in enumerate(leaves)}):
        is_shared = leaves[places[0]][1]
        if _has_values(tensor) and (is_shared or not _is_by_example(tensor, [leaves[place][0] for place in places])):
            weights.append((tensor, is_shared))
    if not weights:
        return None
    tensor, is_shared = max(weights, key=lambda weight: weight[0].numel())
    with internals.outside_transforms():
        values = sample(tensor)
    return _Weight(tuple(tensor.shape), values, is_shared or len(set(values)) > 1)


def _is_by_example(source: Tensor, leaves: list[Tensor]) -> bool:
    """Whether it has the rows of a leaf, or of all microbatches. A layer's weight often has as many by chance."""
    rows = [len(leaf) for leaf in leaves if leaf.ndim]
    has_rows = source.ndim > 0 and len(source) in (*rows, sum(rows))
    return has_rows and (not isinstance(source, nn.Parameter) or source.shape[1:] == leaves[0].shape[1:])


def _node(leaf: Any) -> Any:
    """The node of autograd's that has computed a leaf, if any."""
    tensor = internals.differentiated(data) if isinstance(data := data_of(leaf), Tensor) else None
    return None if tensor is None else tensor.grad_fn


def _is_cast(leaf: Any) -> bool:
    node = _node(leaf)
    return node is not None and node.name() == "ToCopyBackward0" and hasattr(node.next_functions[0][0], "variable")


def _has_values(tensor: Tensor) -> bool:
    """FSDP frees a weight's memory after its forward."""
    return not dtensors.is_dtensor(tensor) and bool(tensor.numel() and address_of(tensor))


def _start(leaf: Any) -> int:
    return leaf.extent.start if type(leaf) is Shard else 0
