"""The traced engine: each stage is recorded once per signature, checked, and replayed without autograd."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from fpipe.core.packets import Packet
from fpipe.core.settings import settings
from fpipe.errors import Error
from fpipe.jit.modes import MODES
from fpipe.jit.signatures import describe, layout
from fpipe.jit.variants import History, Variant
from fpipe.vjp.segments import Backward, Bound, Forward, MicrobatchContext, Segment, States, chained

__all__ = ["Tracer"]

# A stage, its parameters' signature, their tensors, and the variants that this step has used.
_PreparedStage = tuple[Bound, Hashable, list[Tensor], dict[Hashable, Variant]]


class Tracer:
    """Makes traced segments. It keeps the variants that were last used: `limit`, or four times a step's."""

    def __init__(self, limit: int = 256) -> None:
        self._limit = limit
        self._variants: OrderedDict[Hashable, Variant] = OrderedDict()
        self._history = History()
        self._used = 0  # variants in this step

    def __len__(self) -> int:
        """The number of traces."""
        return sum(variant.trace is not None for variant in self._variants.values())

    def __call__(self, bounds: Sequence[Bound], option: bool | str) -> Segment:
        """A segment for one step. Making one begins a step, in which every trace must be checked again."""
        if option not in MODES:
            raise Error(f"jit must be False, True, 'inductor' or 'cudagraphs', not {option!r}.")
        mode = option if isinstance(option, str) else True
        self._history.step += 1
        self._used = 0
        stages: list[_PreparedStage] = [(bound, *describe(bound.params), {}) for bound in bounds]
        switches = mode, settings(), torch.is_inference_mode_enabled()

        def segment(x: Packet, microbatch_context: MicrobatchContext, states: States) -> Forward:
            batch_signature, batch = describe(microbatch_context.batch)
            context = microbatch_context.backward is not Backward.NONE, batch_signature
            previous: Hashable = None  # the trace that made the input, and so fixes its signature

            def run(stage: _PreparedStage, x: Packet, microbatch_context: MicrobatchContext, states: States) -> Forward:
                nonlocal previous
                bound, signature, params, used = stage
                state_signature, state = (None, []) if bound.stage.state is None else describe(states[bound.number])
                source = previous or (_signature(x), context), state_signature
                if (variant := used.get(source)) is None:
                    arguments = signature, _signature(x), state_signature, context
                    key = id(bound.stage.fn), bound.gives_loss, arguments, switches
                    variant = used[source] = self._find(key, bound, mode)
                inputs = [*x.tensors, *batch, *state, *params]
                if not variant.may_replay(bound, microbatch_context):
                    previous = None
                    return variant.run(bound, x, microbatch_context, states, inputs)
                previous = variant.trace
                return variant.replay(bound, x, microbatch_context, states, inputs)

            if len(stages) == 1:
                return run(stages[0], x, microbatch_context, states)
            return chained([partial(run, stage) for stage in stages], x, microbatch_context, states)

        return segment

    def _find(self, key: Hashable, bound: Bound, mode: bool | str) -> Variant:
        variant = self._variants.pop(key, None) or Variant(bound.stage.fn, mode, self._history)
        self._variants[key] = variant
        self._used += 1
        self._limit = max(self._limit, 4 * self._used)
        if len(self._variants) > self._limit:
            self._variants.popitem(last=False)
        return variant


def _signature(x: Packet) -> Hashable:
    form = x.form and describe(x.form.structure.unflatten(x.form.leaves))[0]
    return *map(layout, x.tensors), form, x.wanted, x.aliased
