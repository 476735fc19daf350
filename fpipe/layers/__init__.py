"""Functions for writing stages."""

from fpipe.layers.causal import attention

__all__ = ["attention"]
