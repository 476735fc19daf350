"""Watches what a stage's Python does in one call.

Whatever state the Python reads, it reaches the result through the torch functions that it calls. The ATen operations
are listed too, since TorchScript and `vmap` work behind the functions' back, and a backward has only operations.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpipe.core import internals, jitted, keys
from fpipe.core.functions import LinearFunction
from fpipe.core.settings import settings
from fpipe.core.trees import Tree, flatten
from fpipe.jit.transcripts import Transcript
from fpipe.vjp.segments import Bound, MicrobatchContext
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import Cotangents, InputPass

# Unless they return a tensor, these tell only what the signature says. Fake tensors call them on their own account.
QUERIES = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_contiguous", "is_floating_point"}
QUERIES |= {"device.default", "layout.default"}


class Watch:
    """The transcripts of one call of a stage. It outlives the step, so it holds none of the call's arguments.

    On `fake` tensors no operation is listed. They are followed only to leave out the functions that they call.
    """

    def __init__(self, *, fake: bool = False) -> None:
        self.fake = fake
        self._stream: tuple[int, ...] = ()  # of the stage's random numbers
        self.functions, self.operations = Transcript(), Transcript()
        self.drew = False  # from Python's or NumPy's global generator
        self.python_in_backward = False
        self.busy = False  # within a function or an operation

    def matches(self, earlier: "Watch") -> bool:
        """Whether the stage did the same as under an earlier watch."""
        return self.functions.calls == earlier.functions.calls and self.operations.matches(earlier.operations)

    def functions_suffice(self, earlier: "Watch") -> bool:
        """Whether two matching watches show that the stage's functions tell all that it does."""
        return not (self.python_in_backward or self.functions.incomplete) and self.functions.matches(earlier.functions)

    def stage(self, bound: Bound, context: MicrobatchContext, dry_run: TorchFunctionMode | None = None) -> Bound:
        """The stage, under this watch. A `dry_run` notes the functions itself, and has no operations."""
        self._stream = *context.stream, bound.number

        def fn(*args: Any) -> Any:
            if dry_run:
                return self._call(bound, args, dry_run)
            torch.clear_autocast_cache()  # or only a leaf's first call would cast it
            entries = _nodes(args)
            self.operations.introduce(flatten(args)[0])
            with _Operations(self, self.operations):
                result = self._call(bound, args, _WatchMode(self))
            self.operations.note_call("return", flatten(result)[0])
            self.python_in_backward |= _has_custom_function(_nodes(result), entries)
            return result

        fn.__name__ = bound.stage.name
        return bound._replace(stage=replace(bound.stage, fn=fn))

    def backward(self, input_pass: InputPass, dy: Cotangents, sums: GradAccumulator) -> tuple[Cotangents, Transcript]:
        """Run the whole backward of the watched call. Gives the input's cotangents, and the operations."""
        transcript = self.operations.continued()
        transcript.introduce(dy)
        operations = _Operations(self, transcript)
        noted = cast(GradAccumulator, _NotedSums(sums, operations))
        with self._watching("backward"), operations:
            dx, weight_pass = input_pass(dy, noted)
            weight_pass(noted)
        transcript.note_call("return", dx)
        return dx, transcript

    def _call(self, bound: Bound, args: Sequence[Any], mode: TorchFunctionMode) -> Any:
        """Call the stage's function under a `mode` that notes its calls. Its arguments and result are noted here."""
        self.functions.introduce(flatten(args)[0])
        hooks = internals.hooks_registered()
        with self._watching(), jitted.marked(), mode:
            result = bound.stage.fn(*args)
        hooked = internals.hooks_registered() != hooks
        leaves, structure = flatten(result)
        self.functions.note_call(("return", structure, hooked), leaves)
        self.python_in_backward |= hooked and torch.is_grad_enabled()
        return result

    @contextmanager
    def _watching(self, *part: str) -> Iterator[None]:
        """To seed Python's and NumPy's generators twice is several times cheaper than to read their states."""
        keys.seed_all((), seed := keys.derive(*self._stream, *part))
        with torch.compiler.set_stance("force_eager"):  # as when it is traced
            yield
        after = _next_draws()
        keys.seed_all((), seed)
        self.drew |= _next_draws() != after


class _WatchMode(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = self._watch
        if watch.busy:
            return func(*args, **(kwargs or {}))
        watch.busy, now = True, settings()
        try:
            result = func(*args, **(kwargs or {}))
            if isinstance(result, Tensor) or func.__name__ not in QUERIES:
                watch.functions.note_call((func, now), args, kwargs)
                watch.functions.note_result(result)
                watch.python_in_backward |= now.saving_is_hooked
        finally:
            watch.busy = False
        return result


class _Operations(internals.DispatchMode):
    def __init__(self, watch: Watch, transcript: Transcript) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch, self.transcript, self.paused = watch, transcript, watch.fake

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = self._watch
        busy, watch.busy = watch.busy, True
        try:
            result = func(*args, **(kwargs or {}))
            if not self.paused and func.namespace not in ("prim", "profiler"):
                if func is torch.ops.aten.lift_fresh.default:  # a new tensor of constants
                    args = (_constants(args[0]),)
                self.transcript.note_call(func, args, kwargs)
                self.transcript.note_made(result)
                # Autograd itself detaches an output that a function saves.
                watch.functions.incomplete |= not busy and func is not torch.ops.aten.detach.default
        finally:
            watch.busy = busy
        return result


class _NotedSums:
    """Notes the terms that are added to the sums. Its operations depend on what came before, and are left out."""

    def __init__(self, sums: GradAccumulator, operations: _Operations) -> None:
        self._sums, self._operations = sums, operations

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def method(*args: Any, **kwargs: Any) -> Any:
            listed = [arg if isinstance(arg, Tensor | slice | None) else list(arg) for arg in args]
            self._operations.transcript.note_call(name, listed)
            self._operations.paused = True
            try:
                self._operations.transcript.introduce([result := getattr(self._sums, name)(*listed, **kwargs)])
                return result
            finally:
                self._operations.paused = False

        return method


def _constants(tensor: Tensor) -> Any:
    """Reading a device would make the host wait. What goes there shows in the arguments of `torch.tensor`."""
    return tensor.dtype, tensor.shape, tensor.is_cpu and tensor.contiguous().view(-1).view(torch.uint8).numpy()


def _next_draws() -> tuple[float, float]:
    return random.random(), np.random.random()


def _nodes(tree: Tree) -> set[Any]:
    return {leaf.grad_fn for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)}


def _has_custom_function(roots: set[Any], entries: set[Any]) -> bool:
    seen = {None, *entries}
    while roots := roots - seen:
        if any(not issubclass(internals.function_of(node) or LinearFunction, LinearFunction) for node in roots):
            return True
        seen |= roots
        roots = {child for node in roots for child, _ in node.next_functions}
    return False
