"""Runs the Python blocks of a page of the docs."""

import re
import sys
import types
from contextlib import chdir, contextmanager
from unittest import mock

import torch

import fpipe as fp


def run(page, folder, after=lambda heading, names: None):
    """Run the blocks in order, in `folder`. After each, call `after` with its heading and the page's variables."""
    text, module = page.read_text(), types.ModuleType("page")
    sys.modules["page"] = module
    try:
        with chdir(folder):
            for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
                before = text[: block.start(1)]
                exec(compile("\n" * before.count("\n") + block[1], str(page), "exec"), vars(module))
                after(re.findall(r"^#+ (.*)", before, re.MULTILINE)[-1], module)
    finally:
        del sys.modules["page"]


def run_in(world, page, folder, after=lambda heading, names: None):
    """As `run`, with `world` for each `fp.connect()`, and for each `fp.local` of its size."""
    local = fp.local

    @contextmanager
    def connect():
        with world.background:
            yield world

    def local_or_connect(ranks, **options):
        return local(ranks, **options) if options or ranks != world.size else connect()

    torch.manual_seed(1 + world.process)  # Under torchrun, each process begins with a seed of its own.
    with mock.patch.object(fp, "connect", connect), mock.patch.object(fp, "local", local_or_connect):
        run(page, folder, after)
