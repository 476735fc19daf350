"""Checkpoints, and initialisation of only this rank's leaves."""

from fpipe.checkpoint.initial import initialise, template
from fpipe.checkpoint.loading import load
from fpipe.checkpoint.names import mark_buffers
from fpipe.checkpoint.saving import save

__all__ = ["initialise", "load", "mark_buffers", "save", "template"]
