"""Logs and caches outside the module, as training scripts keep them."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from module_checks import check, piped
from test_modules import CUTS, Block, Net, batches, chain, loss_fn

import fpipe as fp


def split_with(body, layer="b"):
    return fp.from_module(Net(chain, **{layer: Block(body)}), loss_fn, batches()[0], cuts=CUTS)


def ring(log, scale=lambda _: 1):
    at = SimpleNamespace(position=0, calls=0)

    def body(_, y):
        log[at.position] = len(y)
        at.position, at.calls = (at.position + 1) % len(log), at.calls + 1
        return y * scale(at)

    return body


@pytest.mark.parametrize("make", [list, np.array])
def test_a_log_may_be_a_ring(make):
    check(Net(chain, b=Block(ring(make([0] * 3)))), loss_fn, batches(), CUTS)
    piped(split_with(ring(log := make([0] * 3))), batches())
    assert list(log) == [4, 5, 2]


def test_a_meter_may_divide_by_its_count_and_report_a_perplexity():
    meter = SimpleNamespace(total=0.0, count=0, perplexity=None)

    def body(_, y):
        meter.total, meter.count = meter.total + len(y), meter.count + 1
        meter.perplexity = math.exp(meter.total / meter.count)
        return y

    piped(split_with(body), batches())
    assert (meter.total, meter.count) == (14, 4)


@pytest.mark.parametrize(
    ("scale", "name"),
    [(lambda at: 1 + (at.position > 90), "position"), (lambda at: 1 + (at.calls > 5000), "calls")],
)
def test_a_result_may_not_follow_a_rings_position_or_a_count_beside_it(scale, name):
    with pytest.raises(fp.Error, match=f"left in 'at.{name}'"):
        split_with(ring([0] * 100, scale))


def test_a_result_may_not_follow_an_entry_from_long_ago():
    history, at = [], SimpleNamespace(calls=0)

    def body(_, y):
        history.append(len(y))
        at.calls += 1
        return y * history[-100] if at.calls > 100 else y

    with pytest.raises(fp.Error, match="what an earlier call left"):
        split_with(body)
