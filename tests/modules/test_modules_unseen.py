"""Hidden state where it is costly to look: in installed packages, in large data, and in arrays and sets."""

import importlib
import sys
from collections import deque
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from types import SimpleNamespace

import einops
import numpy as np
import pytest
import torch
import torch.distributed as dist
from launch import job
from module_checks import assert_same_grads, check, piped, plain
from test_modules import CUTS, Block, Net, batches, chain, loss_fn

import fpipe as fp
from fpipe.modules.reach import Reach

LIBRARY = """
import warnings
import torch

SCALE, CALLS, WARNED, RAMPS, NOTES = 1.0, 0, False, {}, {}
OPERATORS = torch.library.Library("installed_tools", "FRAGMENT")

class Settings:
    large = False

def backs_off(y):
    global SCALE
    if len(y) == 5:
        SCALE /= 2
    return y * SCALE

def backs_off_by_the_values(y):
    global SCALE
    if y.detach().numel() > 12 and y.abs().max() > 0:
        SCALE /= 2
    return y * SCALE

def backs_off_from_large_values(y):
    global SCALE
    if len(y) == 5 and y.abs().max() > 0.1:
        SCALE /= 2
        return y * SCALE
    return y

def backs_off_and_inverts(y):
    return backs_off(y) * torch.linalg.inv(y[:1, :1].detach()).sign()

def sticks(y):
    Settings.large |= len(y) == 5
    return y * (1 + Settings.large)

def counts(y):
    global CALLS
    if len(y) == 5:
        CALLS += 1
        return y * (1 + (CALLS > 100))
    return y

def keeps_the_first(y):
    return y * NOTES.setdefault("first", y.detach().mean()) if len(y) == 5 else y

def notes(y):
    if len(y) == 5:
        NOTES["factor"] = 2
    return y

def reads(y):
    return y * NOTES.get("factor", 1) if len(y) == 5 else y

def warns_once(y):
    global WARNED
    if len(y) == 5 and not WARNED:
        WARNED = True
        warnings.warn("a long batch")
    return y

def caches(y):
    if len(y) not in RAMPS:
        RAMPS[len(y)] = torch.arange(len(y))[:, None]
    return y * RAMPS[len(y)]

def counts_for_nothing(y):
    global CALLS
    CALLS += len(y) == 5
    return y

def defines_once(y):
    global WARNED
    if len(y) == 5 and not WARNED:
        OPERATORS.define("late(Tensor x) -> Tensor")
        WARNED = True
    return y

class Stream:
    def __init__(self):
        self.classes, self.position = 4, 0

    def __next__(self):
        self.position += 1
        return self.position
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed_tools.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("installed_tools")
    del sys.modules["installed_tools"]


def calling(function):
    return Block(lambda _, y: function(y))


def step(module, **options):
    return piped(fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), batches(), **options)


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("backs_off", "SCALE"),
        ("backs_off_by_the_values", "SCALE"),
        ("backs_off_from_large_values", "SCALE"),
        ("backs_off_and_inverts", "SCALE"),
        ("sticks", "Settings.large"),
        ("counts", "CALLS"),
        ("keeps_the_first", "NOTES"),
        ("notes", "NOTES"),
    ],
)
def test_state_that_other_batches_leave_in_an_installed_package_is_refused(library, name, variable):
    last = {"d": calling(library.reads)} if name == "notes" else {}
    with pytest.raises(fp.Error, match=f"changed .{variable}.* in an installed package"):
        step(Net(chain, b=calling(getattr(library, name)), **last))


@pytest.mark.parametrize("name", ["warns_once", "caches", "counts_for_nothing"])
@pytest.mark.filterwarnings("ignore:a long batch")
def test_an_installed_package_may_warn_cache_and_count(library, name):
    module = Net(chain, b=calling(getattr(library, name)))
    module(batches()[0]["x"])  # so that the example finds a warm cache
    found = step(module)
    assert (name == "counts_for_nothing", name == "warns_once") == (library.CALLS, library.WARNED)
    torch.testing.assert_close(found, piped(check(module, loss_fn, batches(), CUTS), batches()))


def test_it_may_fill_a_cache_between_the_submodules(library):
    """Another process would fill its own."""
    module, long = Net(lambda m, x: chain(m, library.caches(x))), batches()[1]
    module(batches()[0]["x"])
    split, x = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS), None
    for stage in split.stages:
        library.RAMPS.pop(5, None)
        x = stage.fn({name: split.params[name] for name in stage.params}, x, long)
    torch.testing.assert_close(x.total, loss_fn(module, long).total)


def test_an_installed_package_may_set_itself_up_late(library):
    found = step(module := Net(chain, b=calling(library.defines_once)))
    assert_same_grads(found[1], plain(module, loss_fn, batches())[1])


@pytest.mark.filterwarnings("ignore:a long batch")
def test_it_may_warn_in_a_model_that_does_not_run_on_zeros(library):
    module = Net(chain, b=calling(lambda y: library.warns_once(y) * torch.linalg.inv(y[:1, :1].detach()).sign()))
    assert_same_grads(step(module)[1], plain(module, loss_fn, batches())[1])


def test_the_runs_that_judge_a_change_leave_nothing_in_a_log(library):
    module, log = Net(chain, b=calling(library.caches)), []
    module.c.register_forward_hook(lambda _, args, y: log.append(Record(len(y))))
    library.caches(batches()[0]["x"])
    split = fp.from_module(module, loss_fn, batches()[0], cuts=CUTS)
    log.clear()
    piped(split, batches())
    assert [record.visits for record in log] == [3, 5, 2, 4]


def test_a_loader_of_an_installed_package_goes_on_in_its_thread(library):
    stream, rows, turns = library.Stream(), [], (SimpleQueue(), SimpleQueue())

    def load():
        while turns[0].get():
            turns[1].put(rows.append(next(stream)))

    def meanwhile(y):
        turns[0].put(True)
        turns[1].get()
        return y * stream.classes

    (thread := Thread(target=load)).start()
    try:
        module = Net(chain, b=calling(meanwhile))
        assert_same_grads(step(module)[1], plain(module, loss_fn, batches())[1])
    finally:
        turns[0].put(False)
        thread.join()
    assert rows == list(range(1, len(rows) + 1))


def a_cache_grows_in_one_replica(world):
    """einops notes each new kind of array. And only one replica's second batch leaves an entry of `sizes` stale."""
    sizes = np.zeros(8)

    def shared(module, batch):
        if len(batch["x"]) == 5:
            einops.rearrange(batch["x"].numpy(), "a b -> b a")
        sizes[: len(batch["x"])] = len(batch["x"])
        dist.all_reduce(rows := torch.tensor(float(len(batch["x"]))))
        return fp.Sum(loss_fn(module, batch).total / rows)

    split = fp.from_module(module := Net(chain), shared, batches()[0], cuts=[])
    own = batches([3, 5 if world.rank else 2])
    with fp.local(1) as alone:
        loss, _ = fp.Pipeline(split.stages, fp.schedules.gpipe(1, 2), alone).value_and_grad(
            split.params, fp.Microbatches(own)
        )
    torch.testing.assert_close(loss, loss_fn(module, own[0]).total / 6 + loss_fn(module, own[1]).total / 7)


@pytest.mark.multiprocess
def test_a_process_that_judges_a_change_calls_no_collective():
    job(2).run(a_cache_grows_in_one_replica)


def test_the_caller_may_change_an_installed_packages_setting_between_steps(library):
    module, short = Net(chain, b=calling(library.backs_off)), batches([3, 2])
    split = fp.from_module(module, loss_fn, short[0], cuts=CUTS)
    piped(split, short)
    library.SCALE = 3.0
    torch.testing.assert_close(piped(split, short), piped(check(module, loss_fn, short, CUTS), short))


@dataclass(slots=True)
class Record:
    visits: int = 0

    def visit(self, times):
        self.visits += times
        return self.visits


def in_a_record():
    records = [{"visits": 0} for _ in range(5000)]

    def visit(y):
        record = records[7]
        record["visits"] += len(y) == 5
        return y * (1 + record["visits"])

    return visit


def in_slots(size):
    records = tuple(Record() for _ in range(size))
    return lambda y: y * (1 + records[7].visit(len(y) == 5))


def in_a_table(table):
    def bump(counts, index):
        counts[index] = counts[index] + 1

    def visit(y):
        if len(y) == 5:
            bump(table, 7)
        return y * (1 + int(table[7]))

    return visit


def by_numpy():
    table = np.zeros(2**20 + 1, np.int8)

    def visit(y):
        np.add.at(table, [7], 1)
        return y * (1 + int(table[7] > 9))

    return visit


LARGE = {
    "a dict in a long list": (in_a_record, r"records\[7\]\['visits'\]"),
    "slots": (lambda: in_slots(8), r"records\[7\]\.visits"),
    "slots in a long tuple": (lambda: in_slots(5000), r"records\[7\]\.visits"),
    "a huge list": (lambda: in_a_table([0] * (2**20 + 1)), "table"),
    "a huge array": (lambda: in_a_table(np.zeros(2**20 + 1, np.int8)), "table"),
    "a huge array that the example counts in": (by_numpy, "table"),
}


@pytest.mark.parametrize("name", LARGE)
def test_state_within_large_data_is_refused(name):
    make, place = LARGE[name]
    with pytest.raises(fp.Error, match=place):
        step(Net(chain, b=calling(make())))


CHANGES = [
    "data[i] = 1",
    "data[i].count += 1",
    "data[i]['log'].append(1)",
    "self.data[i][:2] *= 2",
    "del data[i]",
    "row = data[i]; row[i] = self",
    "row = data[int(i)]; row['seen'] = True",
    "row = data.get(i); log = row['log']; log += [1]",
    "for j, row in enumerate(data): row.seen = True",
    "[row.update(seen=True) for row in data]",
    "data[i].mul_(2)",
    "np.add(i, 1, out=data)",
    "bump(data, i)",
]
READS = [
    "loss = i / len(data); loss += 1",
    "log = []; log.append(data[i])",
    "out = torch.tensor(data[i]); out[0] = 0",
    "i['weight'] = data[i]['weight']",
    "i += data[i]",
    "bump(i, len(data))",
]


@pytest.mark.parametrize("line", CHANGES + READS)
def test_a_data_set_is_searched_only_if_the_code_changes_it(line):
    scope = {"data": [{"index": index} for index in range(5000)]}
    exec(f"def bump(table, i):\n table[i] += 1\ndef forward(self, i):\n len(data)\n {line}", scope)
    assert (id(scope["data"][7]) in Reach([("", scope["forward"])]).namespaces) == (line in CHANGES)


def test_a_data_set_is_not_searched_for_what_is_changed_under_a_part_of_its_name(library):
    self = SimpleNamespace(NOTES=[{"index": index} for index in range(5000)], log=[])

    def forward(y):
        self.log.append(len(self.NOTES))
        return library.notes(y)

    assert id(self.NOTES[7]) not in Reach([("", forward)]).namespaces


STORES = {
    "an array": (lambda: np.ones(2), lambda store, n: store.__setitem__(1, n), lambda store: float(store[1])),
    "a set": (lambda: {1}, lambda store, n: store.clear() or store.add(n), lambda store: 1 + (3 in store)),
    "a deque": (lambda: deque([1], 1), deque.append, lambda store: store[0]),
}


@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize("jit", [False, True])
def test_a_batch_may_not_read_what_only_the_example_overwrites(name, jit):
    make, write, read = STORES[name]

    def layer(rows):
        store = make()

        def scale(y):
            if len(y) in rows:
                write(store, len(y))
            return y * read(store)

        return calling(scale)

    with pytest.raises(fp.Error, match="'store' before this call has set it"):
        step(Net(chain, b=layer([3])), jit=jit)
    check(Net(chain, b=layer([2, 3, 5])), loss_fn, batches([3, 3, 5, 2]), CUTS, ["1f1b"], jit=jit)


@pytest.mark.parametrize("layer", "bd")
@pytest.mark.parametrize("name", ["the end of a longer batch", "another batch's row"])
def test_a_batch_that_writes_some_entries_may_not_read_the_others(name, layer):
    store = np.zeros(8, np.float32)

    def scale(y):
        if name == "another batch's row":
            store[len(y)] = len(y)
            return y * float(store[len(y) if len(y) != 2 else 5])
        store[: len(y)] = len(y)
        return y * float(store[:3].mean())

    with pytest.raises(fp.Error, match="'store' before this call has set it"):
        step(Net(chain, **{layer: calling(scale)}))


def test_a_log_by_example_keeps_its_entries_and_is_tried_only_at_first(capsys):
    means, rows = np.zeros(12), [{"x": batch["x"], "index": i} for i, batch in enumerate(batches([3] * 12))]

    def logs(module, batch):
        print("call")
        means[batch["index"]] = batch["x"].mean()
        return loss_fn(module, batch)

    split = fp.from_module(Net(chain), logs, rows[0], cuts=[])
    piped(split, rows)
    assert means.tolist() == [row["x"].mean().item() for row in rows]
    means[:], _ = -1, capsys.readouterr()
    piped(split, rows)
    assert capsys.readouterr().out.count("call") == len(rows)


def test_a_batch_may_use_a_part_of_a_scratch_array():
    scratch, calls = np.zeros(8, np.float32), []

    def scale(y):
        calls.append(len(y))
        scratch[: len(y)] = np.arange(len(y)) + len(y)
        return y.relu_() * torch.tensor(scratch[: len(y), None])

    split = check(Net(chain, d=calling(scale)), loss_fn, batches(), CUTS)
    calls.clear()
    piped(split, batches())
    assert calls == [3, 5, 2, 4]


def test_a_layer_that_logs_to_an_array_runs_once_although_some_numbers_stay():
    sizes, calls = np.zeros(2), []

    def logs(y):
        calls.append(len(y))
        sizes[:] = y.shape
        return y

    split = fp.from_module(Net(chain, d=calling(logs)), loss_fn, batches()[0], cuts=CUTS)
    piped(split, batches())
    assert calls == [3, 5, 2, 4]
