"""Decides, for each call of a stage, whether its trace may stand in for its Python.

A stage is traced once two eager calls in a row have done the same. These are real microbatches, so a stage that never
does the same twice costs no trace. In each later step the trace serves only after a check that the Python still does
the same. That is a dry run where one can tell, and otherwise the step's first call, watched.
"""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from fpipe.core import jitted
from fpipe.core.packets import Packet
from fpipe.core.pending import has_arrived
from fpipe.core.trees import flatten
from fpipe.jit import dry_runs
from fpipe.jit.trace import Strides, Trace, check_stamp, stamp_of, strides_of
from fpipe.jit.transcripts import Transcript
from fpipe.jit.trials import Unfaithful, checked_trace
from fpipe.jit.watch import Watch
from fpipe.vjp.segments import Backward, Bound, Forward, MicrobatchContext, States, eager
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, InputPass, WeightPass, nothing_left

_SUSPICIOUS = 50  # steps that trace one stage
_LONGEST_PAUSE = 1024  # calls


@dataclass
class History:
    """What all variants of a pipeline share."""

    step: int = 0
    traced_in: dict[int, set[int]] = field(default_factory=dict)  # by stage: the steps that traced it


class Variant:
    """One function at one signature. All stages with that function and signature share it."""

    def __init__(self, fn: object, mode: bool | str, history: History) -> None:
        self.fn, self._mode, self._history = fn, mode, history  # `fn` is held so that its id is not used again
        self.trace: Trace | None = None
        self._traced_in = -1  # a step
        self._script: Transcript | None = None  # what a dry run is compared with, if one can check the trace
        self._reference: Watch | None = None  # the call that later ones are compared with
        self._watched_in = -1  # the step of the last watched forward or dry run
        self._ran_in = -1  # the step of the last eager forward
        self._ran: dict[int, set[Hashable]] = {}  # by stage: the microbatches that ran eagerly in that step
        self._backwards: dict[Strides, tuple[int, Transcript]] = {}  # the last watched ones, with their steps
        self._changed_within_step = False
        self._changes = 0  # between steps, since a trace last outlived its step
        self._pause = 0  # calls to leave unwatched
        self._refused = False

    def may_replay(self, bound: Bound, context: MicrobatchContext) -> bool:
        """Whether there is a trace, and this step has checked it."""
        return self.trace is not None and not self._is_check(bound, context)

    def _is_check(self, bound: Bound, context: MicrobatchContext) -> bool:
        """Whether this call must run the stage's Python, even if there is a trace."""
        if self._watched_in != self._history.step:
            return True
        if (
            self._ran_in != self._history.step or bound.number not in self._ran
        ):  # its backward may come before that of the stage that was watched
            return self._python_in_backward()
        runs_twice = bound.stage.remat or context.reruns is not None
        return runs_twice and context.stream in self._ran[bound.number]  # to round as its first run did

    def replay(
        self, bound: Bound, x: Packet, context: MicrobatchContext, states: States, inputs: list[Tensor]
    ) -> Forward:
        """Run the trace. `inputs` has the tensors of the input, batch, state and parameters."""
        trace, before = self.trace, states.get(bound.number)
        assert trace is not None
        if trace.random:
            context.seed(bound.number)
        y, after, input_pass = trace(inputs, context.offloadable)
        if bound.stage.state is not None:
            states[bound.number] = after
        if context.backward is Backward.NONE:
            return y, None
        if not self._python_in_backward():
            return y, input_pass
        places = range(len(x.tensors))
        stamp = stamp_of(x.tensors, places)

        def if_unchanged(dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, WeightPass]:
            """The step's watched backward may come after this forward, and show that the trace is stale."""
            if self.trace is trace and self._backwards.get(strides_of(dy), (-1,))[0] == self._history.step:
                return input_pass(dy, sums)
            check_stamp(x.tensors, places, stamp)
            eager_pass = self._eagerly(bound, x, context, {bound.number: before})[1]
            assert eager_pass is not None
            return eager_pass(dy, sums)

        return y, if_unchanged

    def run(self, bound: Bound, x: Packet, context: MicrobatchContext, states: States, inputs: list[Tensor]) -> Forward:
        """Run the stage's Python, for a call that may not replay. If that allows it, the call replays after all."""
        if self._ran_in != self._history.step:
            self._ran_in, self._ran = self._history.step, {}
        is_check, before = self._is_check(bound, context), dict(states)
        if self._script is not None and self._watched_in != self._history.step:
            if dry_runs.repeats(self._script, bound, x, context, states):
                self._watched_in, self._changes = self._history.step, 0
                return self.replay(bound, x, context, states, inputs)
            self._changed(bound, within_step=False)
        result = self._eagerly(bound, x, context, states)
        if self._mode is not True and self.trace is None and self._reference is not None:
            self._eagerly(bound, x, context, dict(before))  # Trace at once, or this step would round unlike the next.
        if self.trace is None or (is_check and self._script is None):
            self._ran.setdefault(bound.number, set()).add(context.stream)
            return result
        states.update(before)
        return self.replay(bound, x, context, states, inputs)

    def _eagerly(self, bound: Bound, x: Packet, context: MicrobatchContext, states: States) -> Forward:
        """The stage gets a copy of its input, which an earlier stage's trace may hold."""
        if self._refused or self._pause:
            self._pause = max(0, self._pause - 1)
            with jitted.marked():
                return eager([bound])(x.copied(), context, states)
        context = context._replace(offloadable=None)  # Its hooks would show in what the call is compared by.
        watch, before = Watch(), dict(states)
        y, input_pass = eager([watch.stage(bound, context)])(x.copied(), context, states)
        self._judge_forward(watch, bound, x, context, before)
        if input_pass is None or not watch.python_in_backward:
            return y, input_pass
        return y, partial(self._watched_backward, watch, bound, input_pass)

    def _python_in_backward(self) -> bool:
        return self._reference is not None and self._reference.python_in_backward

    def _judge_forward(self, watch: Watch, bound: Bound, x: Packet, context: MicrobatchContext, states: States) -> None:
        same_step, self._watched_in = self._watched_in == self._history.step, self._history.step
        if watch.drew:
            self._refuse(bound, "it draws from Python's or NumPy's random generator")
        elif any(map(has_arrived, flatten(context.batch)[0])):  # The next call has another signature.
            self._forget()
        elif self._reference is None:
            self._reference = watch
        elif not watch.matches(self._reference):
            self._changed(bound, within_step=same_step)
            self._reference = None if self._pause else watch
        elif self.trace is None:
            suffice = watch.functions_suffice(self._reference)
            self._make_trace(bound, x, context, states)
            if suffice and not self._refused and dry_runs.repeats(watch.functions, bound, x, context, states):
                self._script = watch.functions
        elif not same_step and not watch.python_in_backward:
            self._changes = 0

    def _watched_backward(
        self, watch: Watch, bound: Bound, input_pass: InputPass, dy: Cotangents, sums: GradAccumulator
    ) -> tuple[Cotangents, WeightPass]:
        layout, now = strides_of(dy), self._history.step
        dx, transcript = watch.backward(input_pass, dy, sums)
        if watch.drew:
            self._refuse(bound, "its backward draws from Python's or NumPy's random generator")
        elif self._reference is not None and watch.matches(self._reference):
            step, earlier = self._backwards.get(layout, (-1, None))
            is_old = self.trace is not None and self._traced_in != now
            # Only a backward in the step of the trace can say what the trace has recorded.
            if not is_old if earlier is None else transcript.matches(earlier):
                self._backwards[layout] = now, transcript
                self._changes = 0 if is_old else self._changes
            else:
                self._changed(bound, within_step=step == now)
        return dx, nothing_left

    def _make_trace(self, bound: Bound, x: Packet, context: MicrobatchContext, states: States) -> None:
        now = self._traced_in = self._history.step
        steps = self._history.traced_in.setdefault(bound.number, set())
        if now not in steps and len(steps) == _SUSPICIOUS - 1:
            warnings.warn(
                f"jit has traced stage {bound.number} ({bound.stage.name}) {_SUSPICIOUS} times. Each new shape needs a "
                "trace, as does each new Python number or string in the arguments or around the function. Pad to a few "
                "lengths, and pass values that change as tensors.",
                stacklevel=1,
            )
        steps.add(now)
        self._backwards = {layout: seen for layout, seen in self._backwards.items() if seen[0] == now}
        try:
            self.trace = checked_trace(bound, x, context, states, self._mode)
        except Unfaithful as reason:
            self._refuse(bound, str(reason))

    def _changed(self, bound: Bound, *, within_step: bool) -> None:
        """Drop the trace. One change within a step is put down to a cache being filled.

        A value that changes in every step would cost a trace in every step, so the pause before the next one grows.
        """
        self._forget()
        if not within_step:
            self._pause = min(4**self._changes - 1, _LONGEST_PAUSE)
            self._changes += self._pause < _LONGEST_PAUSE
        elif self._changed_within_step:
            self._refuse(bound, "what it does changes from call to call")
        self._changed_within_step |= within_step

    def _refuse(self, bound: Bound, reason: str) -> None:
        self._forget()
        if not self._refused:
            jitted.warn_eager(bound.number, bound.stage.name, reason)
        self._refused = True

    def _forget(self) -> None:
        self.trace, self._reference, self._script, self._backwards = None, None, None, {}
