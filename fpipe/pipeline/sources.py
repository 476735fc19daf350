"""The tensors from which a call's arguments were computed, and the check that each gets its whole gradient.

Every process has an autograd graph of its own. If several compute their arguments from copies of one tensor, each copy
gets only a part of the gradient.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.func import debug_unwrap

from fpipe.core import dtensors, internals
from fpipe.core.cutting import Shared
from fpipe.core.leaves import HOLDERS, LAST_BITS, Shard, address_of, alike, data_of, mark, mark_of, sample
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
    """A source of parameters."""

    values: Hashable  # with its shape
    holders: tuple[int, ...]  # the ranks that a pipeline has placed it on, if that is known
    parts: _Parts
    is_the_parameter: bool  # but for a cast


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    values: list[Any]
    is_telling: bool  # whether replicas that have the same values must mean one tensor


class SourceSamples(NamedTuple):
    """What a process tells the others of its sources."""

    of_params: Sequence[_Sample] = ()
    of_batch: _Weight | None = None


class SourceCheck:
    """Processes cannot name a tensor to each other. So two sources count as copies if their values are the same."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._checked: set[int] = set()  # for earlier calls, a hash of the sources' shapes, places and holders
        self._were_alike: set[tuple[int, ...]] = set()  # the shapes of weights before the batch

    def samples(self, params: Tree, batch: Tree) -> SourceSamples:
        """It must be called outside any autograd function, where `torch.func`'s graph can still be seen."""
        if self._world.processes == 1:
            return SourceSamples()
        return SourceSamples(self._of_params(params), _largest_weight(batch) if self._world.replicas > 1 else None)

    def check(self, said: Sequence[SourceSamples], layout: TreeLayout) -> None:
        """Raise, on all processes alike, if a source's copies would get different gradients."""
        if pair := min(_parted([theirs.of_params for theirs in said], layout.frozen), default=None):
            self._checked.clear()
            raise Error(
                f"Processes take the parameters {layout.paths[pair[0]]!r} and {layout.paths[pair[1]]!r} from tensors "
                "with the same values, and each would get only its own process's part of the gradient. If they are one "
                "tensor, make it a parameter that all these stages name, and compute the weights within them. If each "
                "process has its own, take it from pipe.shard, or make it from such a tree with fp.tree.map."
            )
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

    def _of_params(self, params: Tree) -> list[_Sample]:
        """Only the first call with these sources tells, since copies that get different gradients then part."""
        leaves = flatten(params)[0]
        sources = sources_of(dict(enumerate(leaves)), through_pipelines=True)
        with internals.outside_transforms():
            marked = [(x, places, mark_of(x, HOLDERS) or ()) for x, places in sources if _has_values(x)]
            if (form := hash(tuple((x.shape, *places, ranks) for x, places, ranks in marked))) in self._checked:
                return []
            self._checked.add(form)
            values = [(tuple(x.shape), *sample(x)) for x, *_ in marked]
        return [
            _Sample(
                own,
                holders,
                tuple((place, 0 if holders else _start(leaves[place])) for place in places),
                len(places) == 1 and _is_leaf_or_cast(data_of(leaves[places[0]])),
            )
            for own, (_, places, holders) in zip(values, marked, strict=True)
        ]


def _parted(said: Sequence[Sequence[_Sample]], frozen: frozenset[int]) -> Iterator[tuple[int, int]]:
    """Pairs of parameters that two processes may compute from copies of one tensor."""
    trained = [[x for x in theirs if not frozen.issuperset(place for place, _ in x.parts)] for theirs in said]
    is_copied_whole = not any(x.holders for theirs in trained for x in theirs)
    uses: defaultdict[Hashable, defaultdict[int, set[_Parts]]] = defaultdict(lambda: defaultdict(set))
    for process, theirs in enumerate(trained):
        for x in theirs:
            if not (is_copied_whole and x.is_the_parameter):
                uses[x.values, x.holders][process].add(x.parts)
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


def _is_leaf_or_cast(data: Tensor) -> bool:
    node = getattr(internals.differentiated(data), "grad_fn", None)
    return node is None or (node.name() == "ToCopyBackward0" and hasattr(node.next_functions[0][0], "variable"))


def _has_values(tensor: Tensor) -> bool:
    """FSDP frees a weight's memory after its forward."""
    return not dtensors.is_dtensor(tensor) and bool(tensor.numel() and address_of(tensor))


def _start(leaf: Any) -> int:
    return leaf.extent.start if type(leaf) is Shard else 0
