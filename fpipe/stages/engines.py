"""What runs a pipeline's stages, and what it learns about them from one step to the next."""

from collections.abc import Sequence
from functools import cached_property, partial

from fpipe.stages.packets import Packet
from fpipe.stages.pending import arrived, has_arrived
from fpipe.stages.segments import Bound, Compiler, Segment, States, Turn, compose
from fpipe.stages.tape import InputPass
from fpipe.stages.trees import flatten


class Engines:
    """The eager and the traced engine of one pipeline.

    `nonlinear` becomes True, and stays so, once a stage's backward has been seen not to be linear in its cotangent.
    """

    def __init__(self) -> None:
        self.nonlinear = False
        self._read: set[tuple[int, int]] = set()  # (a segment's first stage, the place of a leaf of the batch)

    def finish(self) -> None:
        """End a rank's row: raise any verdict that was put off, and forget what belongs to this step."""

    def segment(self, stages: Sequence[Bound]) -> Segment:
        """One segment for neighbouring stages, for one step."""
        segment = compose(stages, lambda bounds, option: self._tracer(bounds, option))
        return partial(self._fetching, stages[0].number, segment)

    def _fetching(
        self, first: int, inner: Segment, x: Packet, turn: Turn, states: States
    ) -> tuple[Packet, InputPass | None]:
        """Run a segment with plain tensors for the leaves of the batch that it has read before."""
        if len(turn.generators) == 1:  # on the host, where nothing is pending
            return inner(x, turn, states)
        leaves, structure = flatten(turn.batch)
        given = [arrived(leaf) if (first, at) in self._read else leaf for at, leaf in enumerate(leaves)]
        result = inner(x, turn._replace(batch=structure.unflatten(given)), states)
        self._read |= {(first, at) for at, leaf in enumerate(leaves) if has_arrived(leaf)}
        return result

    @cached_property
    def _tracer(self) -> Compiler:
        from fpipe.stages.traced import Tracer  # slow to import, so only a stage that asks for it pays

        return Tracer()
