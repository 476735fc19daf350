"""What runs a pipeline's stages, and what it learns about them from one step to the next."""

from collections.abc import Sequence
from functools import cached_property

from fpipe.stages.segments import Bound, Compiler, Segment, compose


class Engines:
    """The eager and the traced engine of one pipeline.

    `nonlinear` becomes True, and stays so, once a stage's backward has been seen not to be linear in its cotangent.
    """

    def __init__(self) -> None:
        self.nonlinear = False

    def finish(self) -> None:
        """End a rank's row: raise any verdict that was put off, and forget what belongs to this step."""

    def segment(self, stages: Sequence[Bound]) -> Segment:
        """One segment for neighbouring stages, for one step."""
        return compose(stages, lambda bounds, option: self._tracer(bounds, option))

    @cached_property
    def _tracer(self) -> Compiler:
        from fpipe.stages.traced import Tracer  # slow to import, so only a stage that asks for it pays

        return Tracer()
