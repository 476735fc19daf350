"""The tensors from which a call's arguments were computed, and the check that each gets its whole gradient.

Every process has an autograd graph of its own. If several compute their arguments from copies of one tensor, each copy
gets only a part of the gradient.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.func import debug_unwrap

from fpipe.core import dtensors, internals
from fpipe.core.cutting import Shared
from fpipe.core.leaves import LAST_BITS, Shard, address_of, alike, data_of, has_mark, mark, sample
from fpipe.core.microbatches import Microbatches
from fpipe.core.trees import Tree, flatten
from fpipe.errors import Error
from fpipe.pipeline.differentiable import is_custom_vjp
from fpipe.worlds.world import World

_OWN = "_fpipe_own"


class Source(NamedTuple):
    """A leaf of autograd's graph."""

    tensor: Tensor
    places: list[int]  # of the leaves that are computed from it


def sources_of(leaves: Mapping[int, Any]) -> list[Source]:
    """Those of some leaves, given by place. A pipeline's result has none, since its own call has checked them."""
    own: dict[int, Tensor] = {}
    reached: defaultdict[Any, int] = defaultdict(int)  # by node, or by the id of a source: a bit for each place
    for place, leaf in leaves.items():
        if isinstance(data := data_of(leaf), Tensor) and (tensor := internals.differentiated(data)) is not None:
            reached[tensor.grad_fn or id(tensor)] |= 1 << place
            if tensor.grad_fn is None:
                own[id(tensor)] = tensor
    graph = _graph([node for node in reached if node not in own])
    for node in reversed(list(TopologicalSorter(graph).static_order())):
        for behind in graph.get(node, ()):
            if hasattr(behind, "variable"):
                own[id(behind.variable)] = behind.variable
                reached[id(behind.variable)] |= reached[node]
            else:
                reached[behind] |= reached[node]
    return [Source(debug_unwrap(tensor), _places(reached[key])) for key, tensor in own.items()]


def _graph(nodes: list[Any]) -> dict[Any, list[Any]]:
    """These nodes of autograd's and all behind them, each with the next ones."""
    graph: dict[Any, list[Any]] = {}
    while nodes:
        if (node := nodes.pop()) not in graph and not is_custom_vjp(node):
            graph[node] = [behind for behind, _ in node.next_functions if behind is not None]
            nodes += graph[node]
    return graph


def _places(bits: int) -> list[int]:
    places = []
    while bits:
        places.append(bits.bit_length() - 1)
        bits ^= 1 << places[-1]
    return places[::-1]


def mark_own(leaves: Sequence[Any], holders: Sequence[Sequence[int]]) -> None:
    """Mark the leaves that were placed on some ranks, whose values other ranks can have only by chance."""
    for leaf, ranks in zip(leaves, holders, strict=True):
        mark(leaf, _OWN, bool(ranks))


class _Weight(NamedTuple):
    shape: tuple[int, ...]
    values: list[Any]
    is_telling: bool  # whether replicas that have the same values must mean one tensor


class SourceSamples(NamedTuple):
    """What a process tells the others of its sources."""

    of_params: Mapping[Hashable, list[tuple[int, int]]] = {}  # by shape and values: the places, and a shard's start
    of_batch: _Weight | None = None


class SourceCheck:
    """Processes cannot name a tensor to each other. So two sources count as copies if their values are the same."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._checked: set[tuple[int, ...]] = set()  # the places of the computed parameters in earlier calls
        self._were_alike: set[tuple[int, ...]] = set()  # the shapes of weights before the batch

    def samples(self, params: Tree, batch: Tree) -> SourceSamples:
        """It must be called outside any autograd function, where `torch.func`'s graph can still be seen."""
        if self._world.processes == 1:
            return SourceSamples()
        return SourceSamples(self._of_params(params), _largest_weight(batch) if self._world.replicas > 1 else None)

    def check(self, said: Sequence[SourceSamples], paths: Sequence[str]) -> None:
        """Raise, on all processes alike, if a source's copies would get different gradients."""
        first: dict[Hashable, list[tuple[int, int]]] = {}
        for key, parts in (item for theirs in said for item in theirs.of_params.items()):
            if first.setdefault(key, parts) != parts:
                self._checked.clear()
                raise Error(
                    f"Processes compute the parameters {paths[first[key][0][0]]!r} and {paths[parts[0][0]]!r} from "
                    "tensors with the same values, and each would get only its own process's part of the gradient. If "
                    "they are one tensor, make it a parameter that all these stages name, and compute the weights "
                    "within them. If each process has a tensor of its own, take it from pipe.shard."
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

    def _of_params(self, params: Tree) -> dict[Hashable, list[tuple[int, int]]]:
        """Only a first call tells, since copies that get different gradients then part."""
        leaves = flatten(params)[0]
        computed = {place: leaf for place, leaf in enumerate(leaves) if _is_computed(data_of(leaf))}
        if tuple(computed) in self._checked:
            return {}
        self._checked.add(tuple(computed))
        sources = sources_of(computed)
        with internals.outside_transforms():
            return {
                (tuple(tensor.shape), *sample(tensor)): [(place, _start(leaves[place])) for place in places]
                for tensor, places in _may_be_shared(sources, computed)
            }


def _may_be_shared(sources: Sequence[Source], computed: Mapping[int, Any]) -> Iterator[Source]:
    """Leaves out those that belong to one leaf each, and that ranks often have alike, as gains of 1 are."""
    counts = Counter(place for _, places in sources for place in places)
    unmarked = [source for source in sources if _has_values(source.tensor) and not has_mark(source.tensor, _OWN)]
    yield from (source for source in unmarked if len(source.places) > 1)

    def is_cast(tensor: Tensor, places: list[int]) -> bool:
        return counts[places[0]] == 1 and tensor.shape == data_of(computed[places[0]]).shape

    single = [source for source in unmarked if len(source.places) == 1]
    suspects = [source for source in single if len(computed) == 1 or not is_cast(*source)]
    if len({places[0] for _, places in suspects}) == 1:  # Else each leaf has its own, as in LoRA.
        for source in suspects:
            if source.tensor.any() or not (source.tensor.ndim > 1 or is_cast(*source)):  # An update begins at zero.
                yield source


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


def _is_computed(data: Any) -> bool:
    tensor = internals.differentiated(data) if isinstance(data, Tensor) else None
    return tensor is not None and tensor.grad_fn is not None


def _has_values(tensor: Tensor) -> bool:
    """FSDP frees a weight's memory after its forward."""
    return not dtensors.is_dtensor(tensor) and bool(tensor.numel() and address_of(tensor))


def _start(leaf: Any) -> int:
    return leaf.extent.start if type(leaf) is Shard else 0
