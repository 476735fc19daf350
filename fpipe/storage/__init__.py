"""Checkpoints, and initialisation of only this rank's leaves."""

from fpipe.storage.initial import initialise, template
from fpipe.storage.loading import load
from fpipe.storage.names import mark_buffers
from fpipe.storage.saving import save

__all__ = ["initialise", "load", "mark_buffers", "save", "template"]
