"""Random keys: each (key, replica, microbatch, stage) has its own stream of torch's default generators."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def fresh_key() -> int:
    """A key from the caller's generator, so that `torch.manual_seed` fixes a run that passes none."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def derive(*parts: int | str) -> int:
    """A 64-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def generators(device: torch.device) -> tuple[torch.Generator, ...]:
    """The default generators that code on `device` draws from."""
    if device.type != "cuda":
        return (torch.default_generator,)
    torch.cuda.init()
    return torch.default_generator, torch.cuda.default_generators[device.index or 0]


@contextmanager
def borrowed(device: torch.device) -> Iterator[tuple[torch.Generator, ...]]:
    """The default generators, which are put back as they were."""
    found = generators(device)
    states = [generator.get_state() for generator in found]
    try:
        yield found
    finally:
        for generator, state in zip(found, states, strict=True):
            generator.set_state(state)
