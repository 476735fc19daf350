"""Logs and caches outside the module, as training scripts keep them."""

import math
import sys
from collections import defaultdict
from functools import cache, partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from module_checks import check, piped
from test_modules import CUTS, Block, Net, batches, chain, loss_fn
from torch import nn

import fpipe as fp
from fpipe.modules.writes import computes_names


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
    [
        (lambda at: 1 + (at.position > 90), "position"),
        (lambda at: 1 + (8 < at.position < 20), "position"),
        (lambda at: 1 + (at.calls > 5000), "calls"),
    ],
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


@pytest.mark.parametrize("layer", "bd")
def test_a_log_that_nothing_reads_may_begin_with_a_later_batch(layer):
    sizes, by_name, notes = [], defaultdict(list), SimpleNamespace(seen=False, odd_ones=0, lengths={})

    def body(self, y):
        if len(y) == 5:
            sizes.append(len(y))
            by_name["long"].append(len(y))
            notes.seen, notes.lengths["long"] = True, len(y)
            notes.odd_ones += 1
        return y * getattr(self, "scale", len(y) ** 0)

    piped(split_with(body, layer), batches())
    assert (sizes, by_name, vars(notes)) == ([5], {"long": [5]}, {"seen": True, "odd_ones": 1, "lengths": {"long": 5}})
    check(Net(chain, **{layer: Block(body)}), loss_fn, batches(), CUTS)


READERS = {
    "by its name": lambda log: lambda: len(log),
    "by a method": lambda log: log.__len__,
    "as an argument": lambda log: partial(len, log),
    "as a default": lambda log: lambda other=log: len(other),
    "in a table": lambda log: partial(lambda table: len(table["log"]), {"log": log}),
    "in a comprehension": lambda log: lambda: sum(len(log) for _ in range(1)),
    "as an attribute": lambda log: partial(lambda holder: len(holder.log), SimpleNamespace(log=log)),
}


@pytest.mark.parametrize("name", READERS)
def test_it_may_not_if_any_code_can_read_it(name):
    log = []
    size = READERS[name](log)

    def body(_, y):
        if len(y) == 5:
            log.append(len(y))
        return y * (1 + size())

    with pytest.raises(fp.Error, match="which the example left as it was"):
        piped(split_with(body), batches())


def in_a_backward(settings, _):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return dy * settings.factor

    return Scale.apply


def in_a_parameters_hook(settings, layer):
    layer.weight.register_hook(lambda grad: grad * settings.factor)
    return torch.tanh


def by_a_name_from_a_list(settings, _):
    names = ["factor"]
    return lambda y: y * sum(getattr(settings, name) for name in names)


def with_all_attributes(settings, _):
    return lambda y: y * sum(vars(settings).values())


def by_a_name_in_parts(settings, _):
    ending = "tor"
    return lambda y: y * getattr(settings, "fac" + ending)


@pytest.mark.parametrize(
    "reader", [in_a_backward, in_a_parameters_hook, by_a_name_from_a_list, with_all_attributes, by_a_name_in_parts]
)
def test_a_setting_is_no_log_although_the_forward_does_not_name_it_again(reader):
    settings = SimpleNamespace(factor=1.0)

    def body(_, y):
        if len(y) == 5:
            settings.factor = 0.5
        return use(y)

    use = reader(settings, layer := Block(body))
    split = fp.from_module(Net(chain, b=layer), loss_fn, batches()[0], cuts=CUTS)
    with pytest.raises(fp.Error, match="which the example left as it was"):
        piped(split, batches())


@pytest.mark.parametrize(
    "holding",
    [
        lambda fn: type("Scales", (), {"when_long": lambda _, y: fn(y)})(),
        lambda fn: SimpleNamespace(when_long=fn),
        lambda fn: SimpleNamespace(when_long=partial(fn)),
    ],
    ids=["method", "function", "partial"],
)
def test_a_computed_name_may_call_code_that_reads_a_log(holding):
    sizes, mode = [], "long"
    helper = holding(lambda y: y * (1 + len(sizes)))

    def body(_, y):
        if len(y) == 5:
            sizes.append(len(y))
        return getattr(helper, f"when_{mode}")(y)

    with pytest.raises(fp.Error, match="which the example left as it was"):
        piped(split_with(body), batches())


def test_a_default_is_not_taken_for_the_name():
    """Python 3.13 loads two local variables in one instruction."""
    assert computes_names((lambda settings, name: getattr(settings, name, None)).__code__)
    assert not computes_names((lambda settings, default: getattr(settings, "name", default)).__code__)


@pytest.mark.parametrize("settings", [{"scale_1": 1, "scale_2": 1}, {}])
def test_settings_whose_names_differ_in_a_digit_are_not_one_cache(settings):
    def body(_, y):
        settings["scale_1"] = len(y)
        if len(y) == 5:
            settings["scale_2"] = 2
        return y * settings["scale_1"] * settings.get("scale_2", 1)

    with pytest.raises(fp.Error, match=r"scale_2.*which the example left as it was"):
        piped(split_with(body), batches())


CALIBRATIONS = {
    "a flag, and the data": (lambda y: True, lambda y: y.abs().max().item()),
    "a flag, and a shape": (lambda y: True, len),
    "a length, and the data": (len, lambda y: y.abs().max().item()),
}


@pytest.mark.parametrize("name", CALIBRATIONS)
@pytest.mark.parametrize("is_own", [False, True])
def test_a_calibration_is_no_cache_although_it_has_a_key(name, is_own):
    (key, measure), helper = CALIBRATIONS[name], SimpleNamespace(key=False, scale=1.0)

    def body(self, y):
        holder = self if is_own else helper
        if holder.key != key(y):
            holder.key, holder.scale = key(y), measure(y)
        return y / holder.scale

    vars(layer := Block(body)).update(vars(helper))
    split = fp.from_module(Net(chain, d=layer), loss_fn, batches()[0], cuts=CUTS)
    with pytest.raises(fp.Error, match="scale' depends on the batch"):
        piped(split, batches([5, 5, 3, 3]))


def test_torch_reads_the_attributes_of_its_layers():
    activation = nn.LeakyReLU()

    def body(_, y):
        if len(y) == 5:
            activation.negative_slope = 0.5
        return activation(y)

    with pytest.raises(fp.Error, match="negative_slope"):
        piped(split_with(body), batches())


def test_a_module_that_the_forward_imports_is_watched(monkeypatch):
    monkeypatch.setitem(sys.modules, "progress", module := ModuleType("progress"))
    module.calls = 0

    def body(_, y):
        import progress

        progress.calls += 1
        return y * (progress.calls > 100)

    with pytest.raises(fp.Error, match=r"progress\.calls"):
        split_with(body)


COLLECTORS = {  # how a call begins, how it adds a term, and how it reads the terms
    "a sum": (lambda x: setattr(x, "sum", 0), lambda x, _, y: setattr(x, "sum", x.sum + y), lambda x: [x.sum]),
    "a list": (lambda x: x.list.clear(), lambda x, _, y: x.list.append(y), lambda x: x.list),
    "a new list": (lambda x: setattr(x, "list", []), lambda x, _, y: x.list.append(y), lambda x: x.list),
    "a table": (lambda x: x.table.clear(), lambda x, key, y: x.table.update({key: y}), lambda x: x.table.values()),
}


@pytest.mark.parametrize("name", COLLECTORS)
def test_a_term_that_a_layer_adds_only_for_other_batches_is_not_lost(name):
    (begin, add, read), terms = COLLECTORS[name], SimpleNamespace(sum=0, list=[], table={})

    def body(_, y):
        if len(y) == 5:
            add(terms, 0, y.square().sum())
        return y

    def with_terms(module, batch):
        begin(terms)
        main = module(batch["x"]).square().sum()
        add(terms, 1, main)
        return fp.Sum(sum(read(terms)))

    module = Net(chain, b=Block(body))
    with pytest.raises(fp.Error, match=r"'b' changed .*terms.*later stages miss"):
        piped(fp.from_module(module, with_terms, batches()[0], cuts=CUTS), batches())
    check(module, with_terms, batches([5, 3, 5, 2]), CUTS)


@pytest.mark.parametrize("add", [lambda x, y: setattr(x, "sum", x.sum + y), lambda x, y: x.list.append(y)])
def test_nor_is_one_that_it_adds_to_an_object_among_its_arguments(add):
    def body(_, y, terms):
        if len(y) == 5:
            add(terms, y.square().sum())
        return y

    def forward(m, x):
        terms = SimpleNamespace(sum=0, list=[])
        return m.d(m.c(m.b(m.a(x), terms))) + sum(terms.list, terms.sum)

    module = Net(forward, b=Block(body))
    with pytest.raises(fp.Error, match="'b' changed an attribute or an argument"):
        piped(fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), batches())
    check(module, loss_fn, batches([5, 5]), CUTS)


def test_a_layer_that_runs_again_counts_once_under_a_name_with_another_number():
    counts = defaultdict(int)

    def body(_, y, terms):
        counts[f"rows_{len(y)}"] += 1
        terms.append(y.sum())
        return y

    def forward(m, x):
        return m.d(m.c(m.b(m.a(x), terms := []))) + sum(terms)

    piped(fp.from_module(Net(forward, b=Block(body)), loss_fn, batches()[0], cuts=CUTS), batches())
    assert counts == {"rows_3": 1, "rows_5": 1, "rows_2": 1, "rows_4": 1}


def test_a_helper_with_a_cache_may_be_an_argument():
    def body(_, y, helper):
        if len(y) not in helper.tables:
            helper.tables[len(y)] = torch.arange(len(y))[:, None]
        return y * helper.tables[len(y)]

    module = Net(lambda m, x: m.d(m.c(m.b(m.a(x), m.helper))), b=Block(body), helper=SimpleNamespace(tables={}))
    check(module, loss_fn, batches(), CUTS)


def test_a_cache_that_is_filled_between_the_submodules_is_named_as_the_cause():
    positions = cache(lambda rows: torch.arange(rows)[:, None])
    split = fp.from_module(Net(lambda m, x: chain(m, x + positions(len(x)))), loss_fn, batches()[0], cuts=CUTS)
    with pytest.raises(fp.Error, match="fill a cache"):
        piped(split, batches())
