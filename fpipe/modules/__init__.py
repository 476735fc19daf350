"""Stages from an unmodified `nn.Module` and its ordinary loss code.

Each stage runs the user's code from the start, on a throwaway copy of the module (`copies`). What earlier stages
computed is read from a tape, and the run ends at the next cut (`tape`). An example batch shows where things belong
(`example`, `flow`, `layout`), that no call depends on an earlier one (`reach`, `hidden_state`), and that the stages
together compute what the whole does (`fitting`). Each call checks that again (`hidden_state`, `libraries`, `scratch`).
"""

from fpipe.modules.parameters import meta_parameters
from fpipe.modules.split import Split, from_module

__all__ = ["Split", "from_module", "meta_parameters"]
