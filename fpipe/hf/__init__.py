"""Language models from `transformers` as pipelines. It needs the extra `fpipe[transformers]`."""

from fpipe.hf.causal import CausalLM, causal_lm
from fpipe.hf.export import save_pretrained
from fpipe.hf.head import cross_entropy, log_probs

__all__ = ["CausalLM", "causal_lm", "cross_entropy", "log_probs", "save_pretrained"]
