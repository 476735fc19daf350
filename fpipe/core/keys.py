"""Random keys: each (key, replica, microbatch, stage) has its own stream of the global generators."""

import hashlib
import pickle
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fpipe.core import internals
from fpipe.errors import Error

PYTHON_GENERATORS = random.Random, np.random.RandomState, np.random.Generator  # classes


def fresh_key() -> int:
    """A key from the caller's generator, so that `torch.manual_seed` fixes a run that passes none."""
    return int(torch.randint(1 << 62, (), device="cpu"))


def derive(*parts: int | str) -> int:
    """A 64-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


def generators(device: torch.device) -> tuple[torch.Generator, ...]:
    """Torch's default generators that code on `device` draws from."""
    if device.type in ("cpu", "meta"):
        return (torch.default_generator,)
    if device.type == "mps":  # which has one device, and no list of generators
        return torch.default_generator, internals.mps_generator()
    backend = torch.get_device_module(device)
    if not hasattr(backend, "default_generators"):
        raise Error(f"The random numbers of {device.type} devices cannot be set from a key. Use CPU, CUDA, MPS or XPU.")
    backend.init()
    index = backend.current_device() if device.index is None else device.index
    return torch.default_generator, backend.default_generators[index]


def seed_all(torch_generators: Sequence[torch.Generator], seed: int, *, python: bool = True) -> None:
    """Seed these generators, and with `python` also Python's `random` and NumPy's global generator."""
    for generator in torch_generators:
        generator.manual_seed(seed)
    if python:
        # All three are Mersenne Twisters. With the same 32 bits, NumPy's would repeat the numbers of torch's.
        random.seed(seed)
        np.random.seed(seed >> 32)


@contextmanager
def borrowed(device: torch.device) -> Iterator[tuple[torch.Generator, ...]]:
    """Torch's default generators. They are put back as they were, and so are Python's and NumPy's."""
    found = generators(device)
    states = [generator.get_state() for generator in found]
    try:
        with python_borrowed():
            yield found
    finally:
        for generator, state in zip(found, states, strict=True):
            generator.set_state(state)


@contextmanager
def python_borrowed() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def python_state() -> tuple[Any, bytes]:
    """A value that every draw from `random` or `np.random` changes."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def python_generators() -> tuple[Any, ...]:
    """The generators behind the functions of `random` and of `np.random`."""
    return random.random.__self__, np.random.random.__self__  # type: ignore[attr-defined]


def states_of(generators: Iterable[Any]) -> dict[int, Any]:
    """By id, for generators of any library: a value that every draw changes."""
    return {id(generator): _state_of(generator) for generator in generators}


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)
