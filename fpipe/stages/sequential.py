"""What a pipeline means: the stages, one after another, on one device, under `torch.func`."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fpipe.stages import keys
from fpipe.stages.containers import fresh
from fpipe.stages.hooks import after_hooks, hooked_paths
from fpipe.stages.microbatches import Microbatches, cut
from fpipe.stages.paths import frozen_places, select_for
from fpipe.stages.pending import arrived
from fpipe.stages.reducers import Mean, Tally, terms_of
from fpipe.stages.segments import Backward, Bound, Turn, invoke
from fpipe.stages.split import differentiable
from fpipe.stages.stage import Stage
from fpipe.stages.trees import Tree, flatten, tree_map


def sequential(
    stages: Sequence[Stage],
    params: Tree,
    batch: Tree,
    *,
    microbatches: int = 1,
    key: int | None = None,
    state: Tree = None,
    frozen: Sequence[str] = (),
) -> tuple[Any, ...]:
    """What `Pipeline.value_and_grad` must return for the whole parameter tree, to check a pipeline against.

    The number of microbatches matters only to stages that draw random numbers, keep state or mix examples.
    Under `torch.func`, dropout draws another mask than it does elsewhere if its input is not contiguous.
    """
    leaves, structure = flatten(params)
    state_leaves, state_structure = flatten(state)
    reads, keeps = select_for(stages, "params", structure), select_for(stages, "state", state_structure)
    fixed = frozen_places(stages, frozen, structure)
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), torch.device("cpu"))
    parts = cut(batch, len(batch.parts) if isinstance(batch, Microbatches) else microbatches, device)
    parts = fresh(parts, arrived)
    key = keys.fresh_key() if key is None else key

    def objective(trained: dict[int, Tensor]) -> tuple[Any, list[Tensor]]:
        current = [trained.get(at, leaf) for at, leaf in enumerate(leaves)]
        carried = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in state_leaves]
        values = []
        for microbatch, part in enumerate(parts):
            x = None
            for number, stage in enumerate(stages):
                Turn(part, Backward.WHOLE, generators, (key, 0, microbatch)).seed(number)
                states = {number: keeps[number].take(carried)}
                bound = Bound(number, stage, reads[number].take(current), (), False, is_last=number == len(stages) - 1)
                x = invoke(bound, x, part, states)
                for at, leaf in zip(keeps[number].places, flatten(states[number])[0], strict=True):
                    if at is not None:
                        carried[at] = leaf
            values.append(x)
        loss: Any = 0
        for terms in zip(*map(terms_of, values), strict=True):
            count = sum(term[1] for term in terms) if type(terms[0]) is Mean else 1
            loss = loss + sum(term.total for term in terms) / (count or 1)
        results[:] = flatten((values, carried))
        return loss, [x for x in results[0] if isinstance(x, Tensor)]

    results: list[Any] = []  # torch.func returns only tensors, so the other leaves leave this way
    with keys.borrowed(device) as generators:
        start = {at: leaf for at, leaf in enumerate(leaves) if differentiable(leaf) and at not in fixed}
        grads, tensors = torch.func.grad(objective, has_aux=True)(start)
    found = iter(tree_map(Tensor.detach, tensors))
    values, carried = results[1].unflatten([next(found) if isinstance(x, Tensor) else x for x in results[0]])
    value = reduce(Tally.merge, (Tally.of(value, (0, at)) for at, value in enumerate(values))).result()
    flat = [grads.get(at) for at in range(len(leaves))]
    both = value, structure.unflatten(after_hooks(hooked_paths(stages), structure.paths(), leaves, flat))
    return both if state is None else (*both, state_structure.unflatten(carried))
