"""Turns rows of tokens into microbatches with parents."""

from fpipe.packing.packed import Packed, pack

__all__ = ["Packed", "pack"]
