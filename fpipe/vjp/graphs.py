"""Finds the products in an autograd graph whose weight gradients can be computed outside autograd's engine.

A product qualifies if its weight operand is made from parameters alone and nothing else needs those parameters. The
engine then skips that operand, so each use of a parameter counts once.

The answer depends only on the graph's structure, so it is worked out once for each structure.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fpipe.core import internals
from fpipe.vjp.sums import AddsToSum

Node = Any

# For each linear map: the operands that may be the weight, likeliest first, and the saved tensor that each one meets.
_OPERANDS: Mapping[str, tuple[tuple[int, str], ...]] = {
    "AddmmBackward0": ((2, "mat1"), (1, "mat2")),
    "MmBackward0": ((1, "self"), (0, "mat2")),
    "BmmBackward0": ((1, "self"), (0, "mat2")),
    "ConvolutionBackward0": ((1, "input"),),
    "EmbeddingBackward0": ((0, "indices"),),
}
_LEAF, _TRANSPOSE, _CAST, _SLICE = "AccumulateGrad", "TBackward0", "ToCopyBackward0", "SliceBackward0"
_FOREIGN, _OTHER = "foreign leaf", "other"
_KINDS = {internals.node_class(name): name for name in (*_OPERANDS, _LEAF, _TRANSPOSE, _CAST, _SLICE)}
_NOTHING, _INPUT = -1, -2  # the places of a missing edge and of the inputs' node
_LONGEST_TRANSFORM = 48  # nodes between a weight operand and its parameters


class Candidate(NamedTuple):
    """A linear map whose weight gradient the engine can skip. Nodes are known by their places in the survey."""

    place: int
    operand: int
    saved: str
    leaves: tuple[int, ...]
    direct: bool  # whether the gradient has the form of the one leaf, apart from these three:
    transposed: bool
    cast: bool
    sliced: int | None  # the place of a slice of the leaf


class Division(NamedTuple):
    """Which gradients the engine computes."""

    candidates: tuple[Candidate, ...]  # not these
    leaves: frozenset[int]
    inputs: bool
    adders: tuple[int, ...]  # the nodes that must be offered the sum of their first tensor

    def with_leaves(self, leaves: Iterable[int]) -> "Division":
        """Give more leaves to the engine. It then computes every product that reads one, so those are given up."""
        kept, given = self.candidates, self.leaves.union(leaves)
        while lost := [candidate for candidate in kept if not given.isdisjoint(candidate.leaves)]:
            kept = tuple([candidate for candidate in kept if given.isdisjoint(candidate.leaves)])
            given = given.union(*[candidate.leaves for candidate in lost])
        return self._replace(candidates=kept, leaves=given)


class GraphSurvey(NamedTuple):
    """What a walk of one graph has found."""

    nodes: list[Node]  # all but the inputs'
    leaves: dict[int, Tensor]  # the stage's, by place
    foreign: list[Tensor]  # leaves that require grad and are not the stage's
    functions: list[Node]  # the nodes of `autograd.Function`s
    division: Division

    @property
    def reentrant(self) -> bool:
        """Whether it has a reentrant checkpoint."""
        return any(type(node).__name__ == "CheckpointFunctionBackward" for node in self.functions)


def survey(roots: Sequence[Node], entry: Node, own: Mapping[int, Tensor], hooked: bool) -> GraphSurvey:
    """Visit each node once. `entry` is the inputs' node, and `own` has the stage's leaves by id.

    With `hooked`, a hook may want to see a gradient, so no function adds to a sum by itself.
    """
    places = {entry: _INPUT, None: _NOTHING}
    nodes = [root for root in dict.fromkeys(roots) if root is not entry]
    places |= {root: place for place, root in enumerate(nodes)}
    structure: list[str | int] = [places[root] for root in roots]  # and then each node's kind and children
    leaves, foreign = {}, []
    for place, node in enumerate(nodes):
        kind = _KINDS.get(type(node), _OTHER)
        if kind is not _LEAF:
            structure.append(kind)
            for child, _ in node.next_functions:
                if child not in places:
                    places[child] = len(nodes)
                    nodes.append(child)
                structure.append(places[child])
        elif id(leaf := node.variable) in own:
            structure.append(_LEAF)
            leaves[place] = leaf
        else:
            structure.append(_FOREIGN)
            foreign.append(leaf)
    functions = [node for node in nodes if isinstance(node, BackwardCFunction)]
    adding = [places[node] for node in functions if not hooked and issubclass(internals.function_of(node), AddsToSum)]
    return GraphSurvey(nodes, leaves, foreign, functions, _divide(tuple(structure), tuple(adding)))


_Nodes = Mapping[int, tuple[str, list[int]]]  # by place: a node's kind and its children


@lru_cache(maxsize=64)
def _divide(structure: tuple[str | int, ...], adding: tuple[int, ...]) -> Division:
    stack, graph = _parse(structure)
    seen, candidates, adders = set(stack), [], []
    while stack:
        place = stack.pop()
        children = graph[place][1]
        if candidate := _candidate(graph, place):
            candidates.append(candidate)
            children = children[: candidate.operand] + children[candidate.operand + 1 :]
        elif place in adding and graph[children[0]][0] == _LEAF:
            adders.append(place)
            if set(children[1:]) - {_NOTHING}:  # The engine runs it for their sake, and so need not ask for the leaf.
                children = children[1:]
        stack += set(children) - seen
        seen.update(children)
    reached = [place for place in seen if graph[place][0] == _LEAF]
    return Division(tuple(candidates), frozenset(), _INPUT in seen, tuple(adders)).with_leaves(reached)


def _parse(structure: tuple[str | int, ...]) -> tuple[list[int], _Nodes]:
    """The distinct roots, and the graph."""
    roots: list[int] = []
    nodes: list[tuple[str, list[int]]] = []
    for item in structure:
        if isinstance(item, str):
            nodes.append((item, []))
        else:
            (nodes[-1][1] if nodes else roots).append(item)
    return sorted(set(roots)), {_NOTHING: (_OTHER, []), _INPUT: (_FOREIGN, []), **dict(enumerate(nodes))}


def _candidate(graph: _Nodes, place: int) -> Candidate | None:
    kind, children = graph[place]
    for operand, saved in _OPERANDS.get(kind, ()):
        source, steps = children[operand], []
        while graph[source][0] in (_TRANSPOSE, _CAST):
            step, (source,) = graph[source]
            steps.append(step)
        transposed = steps.count(_TRANSPOSE) % 2 == 1
        is_matrix = kind in ("AddmmBackward0", "MmBackward0")
        sliced = source if is_matrix and graph[source][0] == _SLICE else None
        source = source if sliced is None else graph[source][1][0]
        direct = graph[source][0] == _LEAF and kind != "BmmBackward0" and (is_matrix or not transposed)
        if (leaves := _sources(graph, source)) and (direct or saved != "indices"):
            return Candidate(place, operand, saved, leaves, direct, transposed, _CAST in steps, sliced)
    return None


def _sources(graph: _Nodes, place: int) -> tuple[int, ...]:
    """The leaves that an operand is made from, or none if it is an activation."""
    order = [place]
    for place in order:
        kind, children = graph[place]
        if kind == _FOREIGN or kind in _OPERANDS or len(order) > _LONGEST_TRANSFORM:
            return ()
        order += set(children).difference(order)
    return tuple([place for place in order if graph[place][0] == _LEAF])
