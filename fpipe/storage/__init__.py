"""Checkpoints, and initialisation of only this rank's leaves."""

from fpipe.storage.initial import initialise
from fpipe.storage.loading import load
from fpipe.storage.saving import save

__all__ = ["initialise", "load", "save"]
