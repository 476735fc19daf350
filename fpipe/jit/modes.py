"""The ways to run a pass: as it is, through Inductor, or through Inductor and a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fpipe.core import internals, keys
from fpipe.errors import Error
from fpipe.jit import cuts
from fpipe.jit.code import Compiled, render
from fpipe.jit.graph import Op, TracedTensor, aten, generator_states, rewind
from fpipe.vjp.sums import GradAccumulator
from fpipe.vjp.tape import without_autocast

MODES = (True, "inductor", "cudagraphs")
_NOT_COMPILED = (generator_states, rewind, aten.mkldnn_rnn_layer.default, "total")
Kernel = Callable[[list[Tensor]], list[Tensor]]


def build(
    mode: bool | str, ops: list[Op], inputs: Sequence[TracedTensor], results: Sequence[TracedTensor | None]
) -> Compiled:
    """A compiled pass is a kernel and then the additions to the sums, whose memory is new at every step."""
    terms = [op for op in ops if type(op.target) is str]
    body = [op for op in ops if type(op.target) is not str]
    computes = any(value.root is value for op in body for value in op.makes)
    if mode is True or not computes or any(op.target in _NOT_COMPILED for op in ops):
        return render(ops, inputs, results, direct=True)
    reads = cuts.prune(body, [value for op in body for value in op.makes])[1]
    made = [
        value for value in cuts.prune(terms, results)[1] if value not in inputs or (value.writes and value in reads)
    ]
    # Torch's own random kernels keep the numbers those of the eager engine.
    compiled = torch.compile(
        render(body, reads, made, direct=False), fullgraph=True, dynamic=False, options={"fallback_random": True}
    )
    kernel: Kernel = partial(compiled, sums=None)  # type: ignore[call-arg]
    if mode == "cudagraphs" and reads and capturable([value for op in body for value in op.reads + op.makes]):
        kernel = Replay(kernel)
    places, finish = list(map(inputs.index, reads)), render(terms, [*inputs, *made], results, direct=True)

    def part(values: list[Any], sums: GradAccumulator | None) -> list[Any]:
        try:
            with without_autocast():
                values += kernel([values[index] for index in places])
        except internals.compile_error() as error:
            raise Error(f"torch.compile failed on a stage with jit={mode!r}. Give it jit=True.\n{error}") from error
        return finish(values, sums)

    return part


def capturable(values: list[TracedTensor]) -> bool:
    """A graph would freeze whatever happens on the host."""
    return all(value.like.device.type == "cuda" for value in values)


def capture(run: Callable[[], list[Tensor]], device: torch.device) -> tuple[list[Tensor], Callable[[], None]]:
    """The tensors that a graph of `run` writes, and the function that replays it.

    `torch.cuda.graph` would wait for the whole device, and so for receives whose senders wait for this rank.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        run()  # compiling, tuning and cuBLAS's workspace cannot be captured
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog goes on polling
        try:
            outputs = run()
        finally:
            graph.capture_end()
    torch.cuda.current_stream(device).wait_stream(stream)
    return outputs, graph.replay


class Replay:
    """Copies inputs into a graph's buffers and outputs out of them.

    So nothing in flight lives in the graph, and one graph serves every microbatch and every identical block.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._replay: Callable[[], None] | None = None

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if len({tensor.device for tensor in inputs}) > 1:  # attention may keep its seed on the host
            return self._kernel(inputs)
        if self._replay is None:
            self._inputs = list(map(_blank, inputs))
            _fill(self._inputs, inputs)
            with keys.borrowed(inputs[0].device):
                self._outputs, self._replay = capture(lambda: self._kernel(list(self._inputs)), inputs[0].device)
        if any(given.stride() != ours.stride() for given, ours in zip(inputs, self._inputs, strict=True)):
            return self._kernel(inputs)
        _fill(self._inputs, inputs)
        self._replay()
        outputs = list(map(_blank, self._outputs))
        _fill(outputs, self._outputs)
        return outputs


def _blank(like: Tensor) -> Tensor:
    return like.new_empty_strided(like.shape, like.stride())


def _fill(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy with one launch for each dtype."""
    groups: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if not target.is_contiguous():  # its elements may overlap, so copy all the memory that it spans
            span = (target.untyped_storage().nbytes() // target.itemsize,)
            target, source = target.as_strided(span, (1,)), source.as_strided(span, (1,))
        into, out_of = groups.setdefault(target.dtype, ([], []))
        into.append(target)
        out_of.append(source)
    for into, out_of in groups.values():
        internals.copy_each(into, out_of)
