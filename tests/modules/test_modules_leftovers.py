"""What a module leaves in attributes, helper objects and globals: the plain module's result, or a refusal."""

import contextlib
import importlib
import itertools
import queue
import random
import threading
import types
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from launch import job
from module_checks import check, piped, plain
from test_modules import CUTS, Block, Net, batches, chain, loss_fn
from torch import nn

import fpipe as fp
from fpipe.modules.tape import Run

NOTES = {}
CALLS = 0
FLAGS = {"small": False}
PYTHONS, NUMPYS = random.Random(0), np.random.default_rng(0)


def block(body, **attributes):
    layer = Block(body)
    vars(layer).update(attributes)
    return layer


def set_once(make):
    def body(self, y):
        if self.kept is None:
            self.kept = make(self, y)
        return y * self.kept

    return block(body, kept=None)


def running_max(self, y):
    self.top = max(self.top, y.abs().max().item())
    return y / self.top


def longest(self, y):
    self.notes["rows"] = max(self.notes["rows"], len(y))
    return y / self.notes["rows"]


def warms_up(self, y):
    self.helper.calls += 1
    return y * (self.helper.calls > 3)


def makes_a_helper(self, y):
    self.helper = self.helper or types.SimpleNamespace(calls=0)
    return warms_up(self, y)


def counts_globally(self, y):
    global CALLS
    CALLS += 1
    return y * (CALLS > 1000)


def first_time(self, y):
    y, self.first = y * (2 if self.first else 1), False
    return y


def counts_on_the_weight(self, y):
    self.weight.calls = getattr(self.weight, "calls", 0) + 1
    return y


def sticks(self, y):
    self.helper.large = self.helper.large or len(y) == 5
    return y * (2 if self.helper.large else 1)


def sticks_from_the_example(self, y):
    if len(y) == 3:
        self.small = True
    return y * (2 if self.small else 1)


def rarely_sets(self, y):
    if len(y) == 5:
        self.nested["scales"][0] = 2.0
    return y * self.nested["scales"][0]


def adds_in_place(self, y):
    self.helper.total.add_(y.detach().sum())
    return y


def fills_an_array(self, y):
    self.top[0] = max(self.top[0], y.abs().max().item())
    return y / float(self.top[0])


def remembers_its_state():
    layer = set_once(lambda self, _: self.calls.clone())
    layer.register_buffer("calls", torch.zeros(()))
    layer.register_forward_hook(lambda self, _, y: y + self.calls.add_(1))
    return layer


def sticks_in_a_helper(self, y):
    if len(y) == 3:
        self.helper.small = True
    return y * (2 if self.helper.small else 1)


def sticks_globally(self, y):
    if len(y) == 3:
        FLAGS["small"] = True
    return y * (2 if FLAGS["small"] else 1)


def counts_in_a_table(self, y):
    self.helper.seen[7] += 1
    return y * (1 + (self.helper.seen[7] > 99))


def sticks_with(store, key, value):
    """The example sets a value and reads it. Other batches only read it."""

    def body(self, y):
        if len(y) == 3:
            store[key] = value(y)
        return y * store[key]

    return block(body)


def rarely_counts_in_a_table(self, y):
    self.helper.seen[7] += len(y) == 5
    return y * (1 + int(self.helper.seen[7]))


def with_helper(body, **attributes):
    return lambda: block(body, helper=types.SimpleNamespace(**attributes))


def once_full(memory):
    add = memory.append

    def body(_, y):
        add(y.detach().mean(0))
        return y + sum(memory) if len(memory) >= 20 else y

    return block(body)


def with_a_count_of_its_thread():
    own = threading.local()

    def body(_, y):
        own.calls = getattr(own, "calls", 0) + 1
        return y * (own.calls < 50)

    return block(body)


def replaces_a_key(self, y):
    (rows,) = self.helper.last
    self.helper.last.clear()
    self.helper.last[len(y)] = True
    return y * rows


HIDDEN_STATE = {
    "a list that is read once long": (lambda: once_full([]), "memory|add"),
    "a queue that is read once full": (lambda: once_full(deque(maxlen=20)), "memory|add"),
    "a thread's counter": (with_a_count_of_its_thread, r"own\.calls"),
    "a dict's key": (with_helper(replaces_a_key, last={3: True}), r"helper\.last"),
    "the example's flag in a helper": (with_helper(sticks_in_a_helper, small=False), "small' before this call"),
    "a global flag for the example": (lambda: block(sticks_globally), r"small'\]\" before this call has set"),
    "a long list": (with_helper(counts_in_a_table, seen=[0] * 5000), r"helper\.seen"),
    "a large array": (with_helper(counts_in_a_table, seen=np.zeros(5000)), r"helper\.seen"),
    "a long list, rarely": (with_helper(rarely_counts_in_a_table, seen=[0] * 5000), r"helper\.seen"),
    "a long dict, rarely": (with_helper(rarely_counts_in_a_table, seen=dict.fromkeys(range(5000), 0)), r"seen\[7"),
    "a large array, rarely": (with_helper(rarely_counts_in_a_table, seen=np.zeros(5000)), r"helper\.seen"),
    "the example's number": (lambda: sticks_with({"scale": 1.0}, "scale", len), "before this call has set"),
    "the example's number by key": (lambda: sticks_with({"a/b": 1.0}, "a/b", len), "before this call has set"),
    "the example's number in a list": (lambda: sticks_with([1.0], 0, len), "before this call has set"),
    "the example's tensor": (
        lambda: sticks_with({"top": 1.0}, "top", lambda y: y.detach().max()),
        "before this call has set",
    ),
    "a list's iterator": (lambda: block(lambda self, y: y * next(self.rates), rates=iter([1] * 99)), "rates"),
    "Python's generator": (lambda: block(lambda _, y: y * (PYTHONS.random() < 0.999)), "draws from 'PYTHONS'"),
    "NumPy's generator": (lambda: block(lambda _, y: y * (NUMPYS.random() < 0.999)), "draws from 'NUMPYS'"),
    "from the first batch": (lambda: set_once(lambda _, y: y.detach().std()), "kept"),
    "a number from the first batch": (lambda: set_once(lambda _, y: y.std().item()), "kept"),
    "through a list": (lambda: set_once(lambda _, y: torch.tensor(y.abs().amax(0).tolist())), "kept"),
    "through a number": (lambda: set_once(lambda _, y: torch.full((4,), y.max().item())), "kept"),
    "an array": (lambda: block(fills_an_array, top=np.zeros(1)), r"\.top' depends on the batch"),
    "an iterator": (lambda: block(lambda self, y: y * (next(self.clock) > 99), clock=itertools.count()), "clock"),
    "the first state": (remembers_its_state, "kept"),
    "drawn once": (lambda: set_once(lambda *_: torch.rand(4)), "kept"),
    "the first weights": (lambda: set_once(lambda self, _: self.bias.detach().clone()), "kept"),
    "a running maximum": (lambda: block(running_max, top=0.0), "top"),
    "the longest batch": (lambda: block(longest, notes={"rows": 0}), "notes"),
    "a helper's counter": (lambda: block(warms_up, helper=types.SimpleNamespace(calls=0)), r"helper\.calls"),
    "a new helper's counter": (lambda: block(makes_a_helper, helper=None), r"helper\.calls"),
    "a helper's tensor": (lambda: block(adds_in_place, helper=types.SimpleNamespace(total=torch.zeros(()))), "total"),
    "a global counter": (lambda: block(counts_globally), "CALLS"),
    "a flag": (lambda: block(first_time, first=True), "first"),
    "a parameter's counter": (lambda: block(counts_on_the_weight), r"weight\.calls"),
    "a flag for some batches": (lambda: block(sticks, helper=types.SimpleNamespace(large=False)), r"helper\.large"),
    "a flag for the example": (lambda: block(sticks_from_the_example, small=False), r"small' before this call has set"),
    "a list for some batches": (lambda: block(rarely_sets, nested={"scales": [1.0]}), "(nested|' changed an attr)"),
}


@pytest.mark.parametrize("name", HIDDEN_STATE)
@pytest.mark.parametrize("layer", "bd")
def test_state_that_is_not_a_buffer_is_refused_by_name(name, layer):
    make, place = HIDDEN_STATE[name]
    FLAGS["small"] = False
    with pytest.raises(fp.Error, match=place):
        piped(fp.from_module(Net(chain, **{layer: make()}), loss_fn, batches()[0], cuts=CUTS), batches())
    assert CALLS == 0


def grows(self, y):
    if len(y) > self.rows:
        self.rows, self.table = len(y), torch.arange(len(y))[:, None].to(y) + y.new_ones(())
    return y * self.table[: len(y)]


def by_shape(self, y):
    if y.shape not in self.helper.tables:
        table = self.helper.tables[y.shape] = torch.ones_like(y)
        table[:, 0] = 2
    return y * self.helper.tables[y.shape]


def by_name(self, y):
    if (name := f"rows_{len(y)}") not in self.tables:
        self.tables[name] = torch.arange(len(y))[:, None]
    return y * self.tables[name]


def for_the_last_length(self, y):
    if self.helper.table is None or len(y) != self.helper.rows:
        self.helper.rows, self.helper.table = len(y), torch.arange(len(y))[:, None]
    return y * self.helper.table


def notes_shape(self, y):
    self.shape, self.odd, self.output = y.shape, len(y) % 2 == 1, y.detach()
    return y


def makes_a_layer(self, y):
    if self.activation is None:
        self.activation, self.alias = nn.Tanh(), self.bias
    return self.activation(y) * self.alias


def notes_in_a_helper(self, y):
    self.helper.rows, FLAGS["odd"] = len(y), len(y) % 2 == 1
    return y * self.helper.rows + FLAGS["odd"]


def reseeds(self, y):
    PYTHONS.seed(len(y))
    return y * PYTHONS.random()


HARMLESS = {
    "a helper that every call sets": with_helper(notes_in_a_helper, rows=0),
    "a generator that every call seeds": lambda: block(reseeds),
    "a layer that is made on demand": lambda: block(makes_a_layer, activation=None, alias=None),
    "a table that grows": lambda: block(grows, rows=0, table=None),
    "tables by shape": lambda: block(by_shape, helper=types.SimpleNamespace(tables={})),
    "tables by a name with the shape": lambda: block(by_name, tables={}),
    "a constant number": lambda: set_once(lambda _, y: y.shape[1] ** -0.5),
    "a function of the weights": lambda: set_once(lambda self, _: self.bias.exp()),
    "notes that nothing reads": lambda: block(notes_shape),
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("layer", "bd")
def test_caches_and_notes_work(name, layer):
    check(Net(chain, **{layer: HARMLESS[name]()}), loss_fn, batches(), CUTS)


@pytest.mark.parametrize("layer", "bd")
@pytest.mark.parametrize("table", [None, torch.empty(0)])
def test_a_helpers_cache_may_keep_its_key_beside_it(layer, table):
    module = Net(chain, **{layer: with_helper(for_the_last_length, rows=0, table=table)()})
    check(module, loss_fn, batches([3, 3, 5, 5]), CUTS)


def test_a_log_gets_one_entry_for_each_microbatch_and_none_for_the_example():
    log, counts = [], {"calls": 0}

    def logs(_, y):
        log.append(len(y))
        counts["calls"] += 1
        return y

    piped(fp.from_module(Net(chain, b=Block(logs)), loss_fn, batches()[0], cuts=CUTS), batches())
    assert (log, counts) == ([3, 5, 2, 4], {"calls": 4})


def test_a_log_may_be_reported_and_emptied_once_it_is_long(capsys):
    log = []

    def logs(_, y):
        log.append(y.detach().new_tensor(len(y)))
        if len(log) >= 3:
            print(torch.stack(log).sum().item())
            log.clear()
        return y

    piped(fp.from_module(Net(chain, d=Block(logs)), loss_fn, batches()[0], cuts=CUTS), batches())
    assert (capsys.readouterr().out.split()[-1], log) == ("10.0", [4])


def test_a_list_keeps_what_the_layers_of_each_stage_have_logged():
    outputs = [None, None]

    def logs(self, y):
        outputs[self.index] = y.detach()
        return y

    module = Net(chain, a=block(logs, index=0), d=block(logs, index=1))
    piped(fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), batches())
    found = list(outputs)
    module(batches()[-1]["x"])
    torch.testing.assert_close(found, outputs)


def test_a_layer_that_returns_a_record_is_skipped_in_later_stages():
    calls = []
    layer = Block(lambda _, y: calls.append(0) or OrderedDict(value=y, rest=None))
    split = check(Net(lambda m, x: m.d(m.c(m.b(m.a(x)["value"]))), a=layer), loss_fn, batches(), CUTS)
    calls.clear()
    piped(split, batches())
    assert len(calls) == len(batches())


def test_another_thread_can_read_a_log_during_a_call():
    stats, shown = {"rows": 0}, queue.SimpleQueue()

    def logs(_, y):
        with ThreadPoolExecutor(1) as monitor:
            monitor.submit(lambda: shown.put(f"{stats['rows']:d}")).result()
        stats["rows"] = len(y)
        return y

    piped(fp.from_module(Net(chain, d=Block(logs)), loss_fn, batches()[0], cuts=CUTS), batches())
    assert [shown.get() for _ in range(shown.qsize())][-3:] == ["3", "5", "2"]


def test_a_variable_in_the_file_of_an_installed_model_is_watched(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_layer.py").write_text(
        "from torch import nn\n"
        "SEEN = {'long': False}\n"
        "class Layer(nn.Linear):\n"
        "    def forward(self, x):\n"
        "        SEEN['long'] |= len(x) == 5\n"
        "        return super().forward(x) * (1 + SEEN['long'])\n"
    )
    monkeypatch.syspath_prepend(folder)
    module = Net(chain, b=importlib.import_module("installed_layer").Layer(4, 4))
    with pytest.raises(fp.Error, match=r"changed \"SEEN\['long'\]"):
        piped(fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), batches())


def test_layers_that_share_a_container_see_each_others_entries():
    def writes(self, y):
        self.shared["skip"] = y
        return y

    shared = {}
    reads = block(lambda self, y: y + self.shared.get("skip", 0), shared=shared)
    check(Net(chain, a=block(writes, shared=shared), d=reads), loss_fn, batches(), CUTS)


def test_a_hook_that_only_some_batches_register_needs_such_an_example():
    def body(m, x):
        with m.b.register_forward_hook(lambda _, args, y: 2 * y) if len(x) == 5 else contextlib.nullcontext():
            return chain(m, x)

    with pytest.raises(fp.Error, match=r"registers a hook.*takes this path"):
        piped(fp.from_module(Net(body), loss_fn, batches()[0], cuts=CUTS), batches())
    check(Net(body), loss_fn, batches([5, 3, 2, 4]), CUTS)


def leaves_rows(_, y):
    NOTES["rows"] = len(y)
    return y


def rarely_leaves_rows(self, y):
    return leaves_rows(self, y) if len(y) == 5 else y


READERS = {"always": lambda _, y: y / NOTES["rows"], "rarely": lambda _, y: y / (NOTES["rows"] if len(y) == 5 else 1)}


def check_side_value(world, writer, reader):
    module = Net(chain, a=Block(writer), d=Block(READERS[reader]))
    NOTES["rows"] = 1
    split = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS)
    pipe = fp.Pipeline(split.stages, fp.schedules.gpipe(2, 4), world)
    found = pipe.value_and_grad(pipe.shard(split.params), fp.Microbatches(batches()))[0]
    torch.testing.assert_close(found, plain(module, loss_fn, batches())[0])


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.multiprocess
def test_a_python_value_for_a_later_submodule_reaches_it_in_another_process(reader):
    job(2).run(check_side_value, leaves_rows, reader)
    for raised in job(2).attempt(check_side_value, rarely_leaves_rows, reader):
        assert issubclass(raised.kind, fp.Error)
        assert "changed \"NOTES['rows']\", which the example left as it was" in raised.text


class Looped(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(depth))

    def forward(self, x):
        kept, mask = [], x > 0
        for at, layer in enumerate(self.layers):
            kept.append(x)
            x = (layer(x) * mask).tanh() + kept[at // 2]
        return x


def test_a_deep_model_is_right():
    check(Looped(40), loss_fn, batches(), "layers.*", ["1f1b"])


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.slow
def test_the_replays_of_a_deep_model_grow_linearly(monkeypatch, hooks):
    replay, replays = Run._replay, []
    monkeypatch.setattr(Run, "_replay", lambda *args: replays.append(None) or replay(*args))
    counts = []
    for depth in (60, 240):
        replays.clear()
        module = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
        for layer in module if hooks else ():
            layer.register_forward_hook(lambda *_: None)
        fp.from_module(module, loss_fn, batches()[0])
        counts.append(len(replays))
    assert counts[1] < 5 * counts[0]


def test_the_tape_grows_by_one_byte_for_each_earlier_layer():
    module = nn.Sequential(*(nn.Linear(4, 4) for _ in range(40)))
    split, x, sizes = fp.from_module(module, loss_fn, batches()[0], cuts=["10", "39"]), None, []
    for stage in split.stages[:-1]:
        x = stage.fn({name: split.params[name] for name in stage.params}, x, batches()[1])
        sizes.append(len(x["tape"]))
    assert sizes[1] - sizes[0] == 29


def test_stateful_stages_of_one_slot_share_one_run_of_the_module():
    calls, module = [], nn.Sequential(*(nn.BatchNorm1d(4) for _ in range(12)))
    split = check(module, lambda *args: calls.append(0) or loss_fn(*args), batches(), None, ["1f1b"], ranks=2)
    calls.clear()
    piped(split, batches(), ranks=2)
    assert len(calls) == 2 * len(batches())


def test_a_container_may_be_called_in_a_loop():
    module = Net(lambda m, x: m.e(m.e(m.e(m.a(x)))), e=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    assert len(check(module, loss_fn, batches(), "e.*").stages) == 7


def test_a_layout_from_an_earlier_stage_can_be_used():
    def body(m, x):
        h = m.a(x)
        return m.d(m.c(m.b(h + torch.ones(4, layout=h.layout)))) * (2 if h.layout == torch.strided else 3)

    check(Net(body), loss_fn, batches(), CUTS)
