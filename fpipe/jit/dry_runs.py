"""Runs a stage's Python without computing, to see whether it still makes the calls of a transcript.

Each call is compared, put off, and answered with blank tensors like those that it gave before. No kernel runs, and
nothing waits for the device. A traced stage reads no tensor's values, so the blanks do not change its path.

If the stage does something new, or keeps a blank, the calls are made after all and the blanks get their values. The
stage's code is never broken off or left with a blank, since it may be filling a cache.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpipe.core import strides
from fpipe.core.packets import Packet
from fpipe.jit.graph import TensorLayout, each
from fpipe.jit.signatures import Settings, settings
from fpipe.jit.transcripts import Known, Made, Several, Transcript
from fpipe.jit.watch import QUERIES, Watch
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext, States, invoke

_PROMISE = "_fpipe_promise"  # the attribute that marks a blank
_CONTAINERS = dict, list, tuple


def repeats(expected: Transcript, bound: Bound, x: Packet, context: MicrobatchContext, states: States) -> bool:
    """Whether the stage calls the same functions, with the same constants and the same captured tensors."""
    watch, training = Watch(bound, context), context.backward is not Backward.NONE
    run = _DryRun(expected, watch.functions, partial(context.seed, bound.number))

    def call() -> None:
        inputs = [run.copy(tensor, training and index in x.wanted) for index, tensor in enumerate(x.tensors)]
        invoke(watch.stage(run), x._replace(tensors=tuple(inputs)).tree(), context.batch, dict(states))

    with suppress(Exception), torch.set_grad_enabled(training):  # the eager call that follows will raise it again
        try:
            call()
        finally:
            if any(blank() is not None for blank in run.blanks):
                run.catch_up()
        return run.dry and not watch.drew and watch.functions.matches(expected)
    return False


class _Promise:
    """What a blank stands for. Calls that are put off hold this, so that only the stage keeps the blank alive."""

    value: Tensor

    def __init__(self, blank: Tensor) -> None:
        self.blank = weakref.ref(blank)

    def keep(self, value: Tensor) -> None:
        self.value = value
        if (blank := self.blank()) is not None:
            blank.data = value


class _Call(NamedTuple):
    """A call that is put off. It has promises in place of blanks."""

    func: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    settings: Settings
    result: Any


class _DryRun(TorchFunctionMode):
    def __init__(self, expected: Transcript, found: Transcript, seed: Callable[[], None]) -> None:
        self.dry = True
        self.blanks: list[weakref.ref[Tensor]] = []
        self._expected, self._found, self._seed = expected, found, seed
        self._calls: deque[_Call] = deque()
        self._memory: dict[TensorLayout, Tensor] = {}  # blanks that are alike share it

    def copy(self, tensor: Tensor, requires_grad: bool) -> Tensor:
        """A blank for a copy of one of the stage's arguments."""
        blank = self._blank(Made(TensorLayout.of(tensor), requires_grad))
        self._put_off(_copy, (tensor, requires_grad), {}, settings(), blank)
        return blank

    def catch_up(self) -> None:
        """Make the calls that were put off. Later ones are made at once."""
        if self.dry:
            self.dry = False
            self._seed()
        while self._calls:
            call = self._calls.popleft()
            with call.settings.restored():
                result = _call_with_values(call.func, call.args, call.kwargs)
            for promise, value in zip(_leaves(call.result), _leaves(result), strict=True):
                if type(promise) is _Promise:
                    promise.keep(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.dry:
            if func.__name__ in QUERIES and not isinstance(answer := func(*args, **kwargs), Tensor):
                return answer
            expected, found, index, now = self._expected, self._found, len(self._found.calls), settings()
            found.note_call((func, now), args, kwargs)
            if index < len(expected.results) and found.calls[index] == expected.calls[index]:
                result = expected.results[index]
                if type(result) not in (Made, Known, Several) and not any(hasattr(x, _PROMISE) for x in args):
                    return func(*args, **kwargs)  # it sets a switch, or asks about a real tensor
                if self._can_answer(result):
                    self._put_off(func, args, kwargs, now, answer := self._answer(result))
                    return answer
            self.catch_up()
        return _call_with_values(func, _promises(args), _promises(kwargs))

    def _put_off(self, func: Any, args: Any, kwargs: dict[str, Any], now: Settings, answer: Any) -> None:
        self._calls.append(_Call(func, _promises(args), kwargs and _promises(kwargs), now, _promises(answer)))

    def _can_answer(self, result: Any) -> bool:
        """A blank would not show it if a call changed more of a tensor than its values."""
        if type(result) is not Known:
            return type(result) is not Several or all(map(self._can_answer, result.items))
        tensors = self._found.tensors  # a result that is one tensor twice has a number that is not there yet
        known = tensors[result.number]() if result.number < len(tensors) else None
        return known is not None and Made(TensorLayout.of(known), known.requires_grad) == result.now

    def _answer(self, result: Any) -> Any:
        if type(result) is Made:
            self._found.introduce([blank := self._blank(result)])
            return blank
        if type(result) is Several:
            return result.kind([self._answer(item) for item in result.items])
        return self._found.tensors[result.number]() if type(result) is Known else result

    def _blank(self, made: Made) -> Tensor:
        like = made.like
        if (memory := self._memory.get(like)) is None:
            memory = torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=like.device)
            self._memory[like] = memory
        blank = memory.detach().requires_grad_(made.requires_grad)
        setattr(blank, _PROMISE, promise := _Promise(blank))
        if made.base is not None:  # `from_module` passes on the values that are alive
            vars(blank)["_fpipe_base"] = self._found.tensors[made.base]()
        self.blanks.append(promise.blank)
        return blank


def _promises(value: Any) -> Any:
    """Arguments or results, with promises in place of blanks."""
    if not isinstance(value, _CONTAINERS) or type(value) is torch.Size:
        return getattr(value, _PROMISE, value)
    if isinstance(value, dict):
        return {name: _promises(item) for name, item in value.items()}
    items = list(map(_promises, value))
    return items if isinstance(value, list) else tuple(items)


def _call_with_values(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = each(_Promise, lambda promise: promise.value, (args, kwargs))
    return func(*args, **kwargs)


def _leaves(result: Any) -> Iterable[Any]:
    return [leaf for item in result for leaf in _leaves(item)] if isinstance(result, list | tuple) else [result]


def _copy(tensor: Tensor, requires_grad: bool) -> Tensor:
    """Not a leaf, so that it may be changed in place."""
    with torch.enable_grad():
        return strides.copy(tensor).requires_grad_().clone() if requires_grad else strides.copy(tensor)
