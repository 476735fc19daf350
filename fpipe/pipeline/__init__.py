"""`Pipeline`, which ties stages, a schedule and a world together."""

from fpipe.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
