"""The Python values of a run come back as the run had them."""

import dataclasses
import enum
from collections import deque

import launch
import numpy as np
import pytest
import torch

import fpipe as fp

Phase = enum.IntEnum("Phase", ["WARMUP", "DECAY"])
Source = enum.StrEnum("Source", ["WEB", "BOOKS"])


def test_a_value_gets_the_class_that_it_has_in_like(tmp_path):
    fp.save(tmp_path, run := [Phase.DECAY, Source.BOOKS, np.float32(0.1), np.int64(7), np.True_])
    loaded = fp.load(tmp_path, [Phase.WARMUP, Source.WEB, np.float32(0), np.int64(0), np.False_])
    assert loaded == run and list(map(type, loaded)) == list(map(type, run))
    fp.save(tmp_path, [np.float32("nan")])
    assert type(fp.load(tmp_path, [np.float32(0)])[0]) is np.float32


def test_a_value_that_the_class_cannot_hold_stays_as_it_was_saved(tmp_path):
    fp.save(tmp_path, run := [3, 0.5, 0.1, None, "7", 2**80, 1e300])
    like = [Phase.WARMUP, np.int64(0), np.float32(0), np.float32(0), np.int64(0), np.int64(0), np.float32(0)]
    loaded = fp.load(tmp_path, like)
    assert loaded == run and list(map(type, loaded)) == list(map(type, run))


def test_an_empty_deque_gets_what_was_saved_there(tmp_path):
    fp.save(tmp_path, {"recent": deque([2.5, 1.5], maxlen=2)})
    like = {"recent": deque(maxlen=2)}
    recent = fp.load(tmp_path, like)["recent"]
    assert (list(recent), recent.maxlen) == ([2.5, 1.5], 2) and not like["recent"]


@dataclasses.dataclass
class Layer:
    w: torch.Tensor
    heads: int = dataclasses.field(metadata={"static": True})
    activation: object = dataclasses.field(default=torch.tanh, metadata={"static": True})
    others: tuple = dataclasses.field(default=(torch.float32, np.complex64(1j)), metadata={"static": True})


def resume_layers(world, folder):
    pipe = fp.Pipeline([fp.Stage(print, "a"), fp.Stage(print, "b")], fp.schedules.gpipe(2, 1), world)
    pipe.save(folder, pipe.shard({name: Layer(torch.tensor(3.0), 4) for name in "ab"}))
    loaded = pipe.load(folder, pipe.shard({name: Layer(torch.tensor(0.0), 2) for name in "ab"}))
    assert loaded["ab"[world.rank]] == Layer(torch.tensor(3.0), 4)


@pytest.mark.multiprocess
def test_a_static_field_that_no_file_can_hold_comes_from_like(tmp_path):
    with fp.local(2) as world:
        resume_layers(world, tmp_path)
    launch.job(2).run(resume_layers, tmp_path)
    assert fp.load(tmp_path)["a"]["activation"] is None
    with pytest.raises(fp.Error, match="'w' is a builtin"):
        fp.save(tmp_path, Layer(torch.tanh, 4))
