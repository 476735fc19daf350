"""Checkpoints, and initialisation of only this rank's leaves."""

from fpipe.checkpoint.background import BackgroundSave
from fpipe.checkpoint.base import Summaries, bases
from fpipe.checkpoint.initial import initialise, template
from fpipe.checkpoint.loading import load
from fpipe.checkpoint.matching import is_optimizer_state
from fpipe.checkpoint.names import mark_buffers
from fpipe.checkpoint.saving import begin, save

__all__ = [
    "BackgroundSave",
    "Summaries",
    "bases",
    "begin",
    "initialise",
    "is_optimizer_state",
    "load",
    "mark_buffers",
    "save",
    "template",
]
