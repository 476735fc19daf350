"""What a pipeline means: the stages, one after another, on one device, under `torch.func`."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from fpipe.core import keys
from fpipe.core.carries import NO_PAST, Carry, WithCarry
from fpipe.core.cutting import guessed_fields
from fpipe.core.hooks import after_hooks, hooked_paths
from fpipe.core.leaves import differentiable
from fpipe.core.microbatches import EMPTY, Microbatches, deal
from fpipe.core.paths import frozen_places, select_for
from fpipe.core.pending import arrived
from fpipe.core.reducers import Mean, MetricAccumulator, terms_of
from fpipe.core.stage import Stage
from fpipe.core.trees import Tree, flatten, fresh, tree_map
from fpipe.errors import Error
from fpipe.pipeline.fields import check_fields
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext, invoke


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

    Under `torch.func`, dropout draws another mask than it does elsewhere if its input is not contiguous.

    Args:
        stages: The model, as `Stage`s in order.
        params: The whole parameter tree.
        batch: A pytree to cut along dimension 0, or `Microbatches`.
        microbatches: How many to cut it into. That matters only to stages that draw random numbers, keep state or mix
            examples.
        key: An integer that sets the stages' random numbers.
        state: The tree that stages with `state=` read and return.
        frozen: Paths of parameters that get no gradient.
    """
    leaves, structure = flatten(params)
    state_leaves, state_structure = flatten(state)
    reads, keeps = select_for(stages, "params", structure), select_for(stages, "state", state_structure)
    fixed = frozen_places(stages, frozen, structure)
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), torch.device("cpu"))
    (dealt,) = deal(batch, stages, microbatches, device)
    if not (parts := fresh(dealt.parts, arrived)):
        raise Error(EMPTY)
    key = keys.fresh_key() if key is None else key

    def objective(trained: dict[int, Tensor]) -> tuple[Any, list[Tensor]]:
        current = [trained.get(index, leaf) for index, leaf in enumerate(leaves)]
        kept = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in state_leaves]
        values = []
        carries: dict[tuple[int | None, int], Carry] = {}  # by microbatch and stage
        for microbatch, (part, parent) in enumerate(zip(parts, dealt.parents, strict=True)):
            x = None
            for number, stage in enumerate(stages):
                MicrobatchContext(part, Backward.WHOLE, generators, (key, 0, microbatch)).seed(number)
                states = {number: keeps[number].take(kept)}
                bound = Bound(number, stage, reads[number].take(current), (), False, is_last=number == len(stages) - 1)
                if stage.carry:
                    past = carries.get((parent, number), NO_PAST)
                    x, carry, _ = invoke(bound, WithCarry(x, past.tree(), has_children=True), part, states)
                    carries[microbatch, number] = past.followed_by(fresh(carry, Tensor.clone), {})
                else:
                    x = invoke(bound, x, part, states)
                for index, leaf in zip(keeps[number].places, flatten(states[number])[0], strict=True):
                    if index is not None:
                        kept[index] = leaf
            values.append(x)
        loss: Any = 0
        for terms in zip(*map(terms_of, values), strict=True):
            count = sum(term[1] for term in terms) if type(terms[0]) is Mean else 1
            loss = loss + sum(term.total for term in terms) / (count or 1)
        results[:] = flatten((values, kept))
        return loss, [x for x in results[0] if isinstance(x, Tensor)]

    results: list[Any] = []  # torch.func returns only tensors, so the other leaves leave this way
    with keys.borrowed(device) as generators:
        start = {index: leaf for index, leaf in enumerate(leaves) if differentiable(leaf) and index not in fixed}
        grads, tensors = torch.func.grad(objective, has_aux=True)(start)
    found = iter(tree_map(Tensor.detach, tensors))
    values, kept = results[1].unflatten([next(found) if isinstance(x, Tensor) else x for x in results[0]])
    value = reduce(
        MetricAccumulator.merge, (MetricAccumulator.of(value, (0, index)) for index, value in enumerate(values))
    ).result()
    flat = [grads.get(index) for index in range(len(leaves))]
    if not isinstance(batch, Microbatches) and (guesses := guessed_fields(batch, microbatches)):
        check_fields(partial(sequential, stages, params, key=key, state=state), batch, microbatches, guesses)
    both = value, structure.unflatten(after_hooks(hooked_paths(stages), structure.paths(), leaves, flat))
    return both if state is None else (*both, state_structure.unflatten(kept))
