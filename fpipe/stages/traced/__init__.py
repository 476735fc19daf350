"""The traced engine: each stage is recorded once per signature, and replayed without autograd."""

import pickle
import random
import traceback
import warnings
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import optree
import torch

from fpipe.errors import Error
from fpipe.stages.packets import Packet
from fpipe.stages.segments import Backward, Bound, Segment, States, Turn, chained, eager
from fpipe.stages.tape import InputPass
from fpipe.stages.traced.graph import FakeTensor
from fpipe.stages.traced.modes import MODES
from fpipe.stages.traced.signatures import WAY_OUT, describe, layout, settings
from fpipe.stages.traced.surroundings import PACKAGE, Surroundings
from fpipe.stages.traced.trace import Trace

__all__ = ["Tracer"]

_SUSPICIOUS = 50
_RETRACED = (
    f"{_SUSPICIOUS} times. Each new shape needs a trace, as does each new Python number or string in the arguments or "
    "around the function. Pad to a few lengths, and pass values that change as tensors."
)
_REASONS = {
    "DataDependentOutputException": "it reads a tensor's value in Python",
    "DynamicOutputShapeException": "a shape depends on a tensor's values",
    "UnsupportedOperatorException": "an operation has no fake implementation",
}


class Tracer:
    """Makes traced segments, and keeps the `limit` traces that were last used."""

    def __init__(self, limit: int = 256) -> None:
        self._limit = limit
        self._traces: OrderedDict[tuple[Hashable, ...], Trace] = OrderedDict()  # a key starts with the function's id
        self._watched: dict[int, Surroundings] = {}
        self._counts: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._traces)

    def __call__(self, bounds: Sequence[Bound], option: bool | str) -> Segment:
        if option not in MODES:
            raise Error(f"jit must be False, True, 'inductor' or 'cudagraphs', not {option!r}.")
        self._drop_stale({id(bound.stage.fn) for bound in bounds})
        # For each stage: its parameters' signature, their tensors, and the traces that this step has used.
        stages: list[Any] = [(bound, *describe(bound.params), {}) for bound in bounds]

        def segment(x: Packet, turn: Turn, states: States) -> tuple[Packet, InputPass | None]:
            training = turn.backward is not Backward.NONE
            batch_signature, batch = describe(turn.batch)
            context = option, training, batch_signature, settings()
            source: Hashable = _signature(x), context

            def run(stage: Any, x: Packet, turn: Turn, states: States) -> tuple[Packet, InputPass | None]:
                nonlocal source
                bound, signature, params, used = stage
                state_signature, state = describe(states.get(bound.number))
                if (trace := used.get((source, state_signature))) is None:
                    key = id(bound.stage.fn), bound.gives_loss, signature, _signature(x), state_signature, context
                    trace = used[source, state_signature] = self._find(key, bound, x, turn, states, option)
                source = trace  # which fixes the next stage's signature
                if trace.random:
                    turn.seed(bound.number)
                y, after, pull = trace([*x.tensors, *batch, *state, *params])
                if bound.stage.state is not None:
                    states[bound.number] = after
                return y, pull if training else None

            if len(stages) == 1:
                return run(stages[0], x, turn, states)
            return chained([partial(run, stage) for stage in stages], x, turn, states)

        return segment

    def _drop_stale(self, functions: set[int]) -> None:
        for fn in functions:
            if fn in self._watched and self._watched[fn].changes():
                del self._watched[fn]
                self._traces = OrderedDict(item for item in self._traces.items() if item[0][0] != fn)

    def _find(self, key: Any, bound: Bound, x: Packet, turn: Turn, states: States, option: bool | str) -> Trace:
        if (trace := self._traces.pop(key, None)) is None or not trace.fits():
            self._drop_stale(set(self._watched))
            try:
                trace = self._trace(bound, x, turn, states, option)
            finally:
                for watched in self._watched.values():  # what the stage itself has just changed is no news
                    watched.changes()
        self._traces[key] = trace
        if len(self._traces) > self._limit:
            self._traces.popitem(last=False)
        return trace

    def _trace(self, bound: Bound, x: Packet, turn: Turn, states: States, option: bool | str) -> Trace:
        self._counts[bound.number] += 1
        if self._counts[bound.number] == _SUSPICIOUS:
            warnings.warn(f"jit has traced stage {bound.number} ({bound.stage.name}) {_RETRACED}", stacklevel=1)
        # On real tensors first: the stage's own faults are raised as they are, and its caches fill with real values.
        eager([bound], trial=True)(x.copied(), turn, dict(states))
        watched = self._watched[id(bound.stage.fn)] = Surroundings(bound.stage.fn)
        drawn = _python_generators()
        try:
            with torch.inference_mode(False):
                training = turn.backward is not Backward.NONE
                trace = Trace(bound, x, turn.batch, states.get(bound.number), training, option)
            if _python_generators() != drawn:
                raise NotImplementedError("it draws from Python's or NumPy's random generator")
            if any(isinstance(value, FakeTensor) for value in watched.changes()):
                raise NotImplementedError("it assigns a tensor to a variable that outlives the call")
        except Exception as error:
            raise _untraceable(bound, error) from error
        return trace


def _signature(x: Packet) -> Hashable:
    form = x.form and describe(x.form.structure.unflatten(x.form.leaves))[0]
    return *map(layout, x.tensors), form, x.wanted, x.aliased


def _python_generators() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _untraceable(bound: Bound, error: Exception) -> Error:
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith((*torch.__path__, *optree.__path__, PACKAGE))]
    lines = traceback.format_list(outside[-1:])
    reason = _REASONS.get(type(error).__name__, str(error).partition("\n")[0].partition(". If")[0].rstrip("."))
    part = "the backward of " if any(frame.name == "_record_backward" for frame in frames) else ""
    return Error(
        f"jit cannot trace {part}stage {bound.number} ({bound.stage.name}): {reason}.\n{''.join(lines)}{WAY_OUT}"
    )
