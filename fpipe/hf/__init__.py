"""Language models from `transformers` as pipelines. It needs the extra `fpipe[transformers]`."""

from fpipe.hf.causal import CausalLM, causal_lm

__all__ = ["CausalLM", "causal_lm"]
