"""Runs a stage's Python without computing, to see whether it still makes the calls of a transcript.

Each call is compared, put off, and answered with blank tensors like those that it gave before. No kernel runs, and
nothing waits for the device. A traced stage reads no tensor's values, so the blanks do not change its path.

If the stage does something new, or keeps a blank, the calls are made after all and the blanks get their values. The
stage's code is never broken off or left with a blank, since it may be filling a cache.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpipe.core import jitted, strides
from fpipe.core.packets import Packet
from fpipe.core.settings import settings
from fpipe.jit.graph import each
from fpipe.jit.signatures import TensorLayout
from fpipe.jit.transcripts import Known, Made, Several, Transcript, read
from fpipe.jit.watch import QUERIES, Watch
from fpipe.vjp.segments import Backward, Bound, MicrobatchContext, States, invoke


def repeats(expected: Transcript, bound: Bound, x: Packet, context: MicrobatchContext, states: States) -> bool:
    """Whether the stage calls the same functions, with the same constants and the same captured tensors."""
    watch, training = Watch(), context.backward is not Backward.NONE
    run = _DryRun(expected, watch.functions, partial(context.seed, bound.number))

    def call() -> None:
        inputs = [run.input(tensor, training and index in x.wanted) for index, tensor in enumerate(x.tensors)]
        invoke(watch.stage(bound, context, run), x._replace(tensors=tuple(inputs)).tree(), context.batch, dict(states))

    with suppress(Exception), torch.set_grad_enabled(training):  # the eager call that follows will raise it again
        try:
            call()
        finally:
            if run.dry and any(blank() is not None for blank in run.blanks):
                run.catch_up()
        return run.dry and not watch.drew and watch.functions.matches(expected)
    return False


class _DryRun(TorchFunctionMode):
    """It knows blanks only by their numbers in the transcript, so that only the stage keeps them alive."""

    def __init__(self, expected: Transcript, found: Transcript, seed: Callable[[], None]) -> None:
        self.dry = True
        self.blanks: list[weakref.ref[Tensor]] = []
        self._expected, self._found, self._seed = expected, found, seed
        self._values: dict[int | None, Tensor] = {}  # the real tensors, by number
        self._inputs: dict[int, Callable[[], Tensor]] = {}  # by a blank's id, and then its number: what makes its value
        self._put_off: list[tuple[int, int]] = []  # a call's place, and the number of the first tensor that it makes
        self._memory: dict[TensorLayout, Tensor] = {}  # blanks that are alike share it

    def input(self, tensor: Tensor, requires_grad: bool) -> Tensor:
        """A blank for a copy of an entry of the stage's input."""
        blank = self._blank(Made(TensorLayout.of(tensor), requires_grad))
        jitted.stand_for(blank, tensor)
        self._inputs[id(blank)] = partial(_copy, tensor, requires_grad)
        return blank

    def __enter__(self) -> Self:
        """The stage's arguments have their numbers now."""
        given: dict[int, Any] = {number: reference() for number, reference in enumerate(self._found.tensors)}
        self._inputs = {number: self._inputs[id(x)] for number, x in given.items() if id(x) in self._inputs}
        self._values = {number: x for number, x in given.items() if number not in self._inputs}
        return super().__enter__()  # type: ignore[no-untyped-call, no-any-return]

    def catch_up(self) -> None:
        """Make the calls that were put off. Later ones are made at once."""
        self.dry = False
        self._seed()
        for number, make in self._inputs.items():
            self._fill(number, make())
        for place, first in self._put_off:
            (func, then), args, kwargs = self._found.calls[place]
            with then.restored():
                result = func(*read(args, self._values), **read(kwargs, self._values))
            for number, value in enumerate(_new_tensors(self._expected.results[place], result), first):
                self._fill(number, value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, expected, found = kwargs or {}, self._expected, self._found
        if self.dry:
            if func.__name__ in QUERIES and not isinstance(answer := func(*args, **kwargs), Tensor):
                return answer
            place, known = len(found.calls), len(found.tensors)
            found.note_call((func, settings()), args, kwargs)
            for number in range(known, len(found.tensors)):  # captured tensors, which the stage may let go of
                self._values[number] = found.tensors[number]()  # type: ignore[assignment]
            if place < len(expected.results) and found.calls[place] == expected.calls[place]:
                result = expected.results[place]
                if type(result) not in (Made, Known, Several) and not any(map(self._is_blank, args)):
                    return func(*args, **kwargs)  # it sets a switch, or asks about a real tensor
                if self._can_answer(result):
                    self._put_off.append((place, len(found.tensors)))
                    return self._answer(result)
            self.catch_up()
        args, kwargs = each(Tensor, lambda tensor: self._values.get(found.number(tensor), tensor), (args, kwargs))
        return func(*args, **kwargs)

    def _is_blank(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self._found.number(value) not in self._values

    def _fill(self, number: int, value: Tensor) -> None:
        self._values[number] = value
        if (blank := self._found.tensors[number]()) is not None:
            blank.data = value

    def _can_answer(self, result: Any) -> bool:
        """A blank would not show it if a call changed more of a tensor than its values."""
        if type(result) is not Known:
            return type(result) is not Several or all(map(self._can_answer, result.items))
        tensors = self._found.tensors  # a result that is one tensor twice has a number that is not there yet
        known = tensors[result.number]() if result.number < len(tensors) else None
        return known is not None and Made(TensorLayout.of(known), known.requires_grad) == result.now

    def _answer(self, result: Any) -> Any:
        if type(result) is Made:
            self._found.add(blank := self._blank(result))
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
        if made.base is not None:  # `from_module` passes on the values that are alive
            vars(blank)["_fpipe_base"] = self._found.tensors[made.base]()
        self.blanks.append(weakref.ref(blank))
        return blank


def _new_tensors(described: Any, result: Any) -> Iterator[Tensor]:
    if type(described) is Made:
        yield result
    elif type(described) is Several:
        for pair in zip(described.items, result, strict=True):
            yield from _new_tensors(*pair)


def _copy(tensor: Tensor, requires_grad: bool) -> Tensor:
    """Not a leaf, so that it may be changed in place."""
    with torch.enable_grad():
        return strides.copy(tensor).requires_grad_().clone() if requires_grad else strides.copy(tensor)
