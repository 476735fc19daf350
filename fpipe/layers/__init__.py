"""Functions for writing stages."""

from fpipe.layers.causal import attention
from fpipe.layers.losses import cross_entropy, log_probs
from fpipe.layers.vocabulary import Vocabulary

__all__ = ["Vocabulary", "attention", "cross_entropy", "log_probs"]
