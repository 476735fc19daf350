"""What runs a pipeline's stages, and what it learns about them from one step to the next."""

from collections.abc import Sequence
from functools import cached_property

from fpipe.stages.segments import Bound, Compiler, Segment, compose


class Engines:
    """The eager and the traced engine of one pipeline."""

    def segment(self, stages: Sequence[Bound]) -> Segment:
        """One segment for neighbouring stages, for one step."""
        return compose(stages, lambda bounds, option: self._tracer(bounds, option))

    @cached_property
    def _tracer(self) -> Compiler:
        from fpipe.stages.traced import Tracer  # slow to import, so only a stage that asks for it pays

        return Tracer()
