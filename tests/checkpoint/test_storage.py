"""Checkpoints move between layouts, survive faults, and name what is wrong with them."""

import collections
import dataclasses
import errno
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from fpipe import optim
from fpipe.checkpoint import checksums, division, files, load, save
from fpipe.core.leaves import Elsewhere, Extent, Shard
from fpipe.core.trees import flatten, tree_map
from fpipe.errors import Error

FIXTURES = Path(__file__).parents[1] / "fixtures"


def in_threads(count, fn):
    """Run `fn(world)` with a thread for each process, and return the futures."""
    barrier, posted = threading.Barrier(count, timeout=30), [None] * count

    def process(at):
        def exchange(value, label):
            posted[at] = value, label
            barrier.wait()
            values, labels = zip(*posted, strict=True)
            barrier.wait()
            assert set(labels) == {label}
            return list(values)

        return fn(SimpleNamespace(process=at, processes=count, exchange=exchange, device=None, timeout=30))

    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(process, at) for at in range(count)]


def save_parts(paths, trees):
    """Save with a thread for each process. Returns each one's error, or None."""
    paths = paths if isinstance(paths, list) else [paths] * len(trees)
    futures = in_threads(len(trees), lambda world: save(paths[world.process], trees[world.process], world))
    return [future.exception() for future in futures]


def part(x, replica, replicas):
    size = -(-x.numel() // replicas)
    start, stop = min(replica * size, x.numel()), min((replica + 1) * size, x.numel())
    return Shard({Extent(tuple(x.shape), start, stop): x.flatten()[start:stop].clone()})


def random_layout(tree, rng):
    """The tree of each process, with some leaves tied across ranks."""
    ranks, replicas, sharded = rng.randint(1, 3), rng.randint(1, 4), rng.random() < 0.7
    owners = {name: {rng.randrange(ranks), rng.randrange(ranks)} for name in tree}
    return [
        {k: Elsewhere() if rank not in owners[k] else part(x, at, replicas) if sharded else x for k, x in tree.items()}
        for rank in range(ranks)
        for at in range(replicas)
    ]


def on_meta(tree):
    def move(x):
        if isinstance(x, Shard):
            return Shard({x.extent: x.data.to("meta")})
        return x.to("meta") if isinstance(x, torch.Tensor) else x

    return tree_map(move, tree)


def assert_same(found, expected):
    (found, structure), (expected, wanted) = flatten(found), flatten(expected)
    assert structure == wanted
    for a, b in zip(found, expected, strict=True):
        if isinstance(b, torch.Tensor | Shard):
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        else:
            assert repr(a) == repr(b)


def stored_bytes(folder):
    return sum(x.nbytes for file in folder.glob("*/*") for x in safetensors.torch.load_file(file).values())


@pytest.mark.parametrize("seed", range(25))
def test_a_checkpoint_moves_between_any_two_layouts(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(division, "FILE_BYTES", 400)
    monkeypatch.setattr(files, "STAGING_BYTES", 50)
    monkeypatch.setattr(checksums, "CHUNK_BYTES", 28)
    rng = random.Random(seed)
    shapes = [[rng.choice([0, 1, 1, 2, 3, 3, 5, 5, 7]) for _ in range(rng.randint(0, 4))] for _ in range(8)]
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.complex64]
    tree = {f"n.{i}": torch.arange(1, math.prod(s) + 1).view(s).to(rng.choice(dtypes)) for i, s in enumerate(shapes)}
    assert not any(save_parts(tmp_path, random_layout(tree, rng)))
    assert stored_bytes(tmp_path) == sum(x.nbytes for x in tree.values())
    assert_same(load(tmp_path), tree)
    for mine in random_layout(tree, rng):
        assert_same(load(tmp_path, on_meta(mine)), mine)


def test_every_kind_of_leaf_comes_back(tmp_path):
    base = torch.randn(4, 6)
    tree = {
        "views": [base, base, base.T, base[1:3], base[:, ::2], base[0].expand(3, 6), torch.ones(()).expand(2, 2)],
        "types": (
            base > 0,
            base.half(),
            base.double(),
            torch.randn(3, dtype=torch.complex64).conj(),
            torch.get_rng_state(),
        ),
        "single": [base[:1, 0], torch.ones(()).expand(1), torch.arange(6)[::7]],
        "values": [None, True, 3, 2**80, 0.1, math.inf, math.nan, "é\n", {}, [], ()],
        "odd keys": {7: torch.tensor(1.0), "": 1, "a/../b": torch.zeros(0, 3), "__metadata__": torch.ones(1)},
    }
    save(str(tmp_path / "new" / "folder"), tree)
    assert_same(load(tmp_path / "new" / "folder"), tree)
    assert_same(load(tmp_path / "new" / "folder", tree), tree)
    save(tmp_path, base)
    assert_same(load(tmp_path), base)


def test_like_gives_containers_and_layout_and_is_left_alone(tmp_path):
    pair, record = collections.namedtuple("Pair", "w step"), dataclasses.make_dataclass("Record", ["pair"])
    w = torch.randn(2, 3, 4, 4)
    save(tmp_path, {"run": record(pair(w, np.int64(5))), "other": 1})
    assert_same(load(tmp_path), {"run": {"pair": {"w": w, "step": 5}}, "other": 1})
    old = torch.zeros_like(w, memory_format=torch.channels_last, requires_grad=True)
    new = load(tmp_path, {"run": record(pair(old, 0))})["run"].pair
    assert new.step == 5 and torch.equal(new.w, w) and not old.any()
    assert new.w.stride() == old.stride() and new.w.requires_grad and new.w.is_leaf
    assert torch.equal(load(tmp_path, {"run.pair.w": old})["run.pair.w"], w)


@pytest.mark.parametrize("cls", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.Rprop, torch.optim.Adafactor])
@pytest.mark.parametrize("stop", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_optimizer_continues_bit_for_bit(tmp_path, cls, stop, dtype):
    opt = optim.from_torch(cls, lambda step: 0.1 / (1 + step), donate=True)
    params = {"w": torch.randn(5, 33, dtype=dtype), "frozen": torch.randn(200, 100, dtype=dtype)}

    def train(run, steps):
        for _ in range(steps):
            run = opt.update({"w": run[0]["w"].sin(), "frozen": None}, run[1], run[0])
        return run

    run = train((params, opt.init(params)), stop)
    save(tmp_path, run)
    assert stored_bytes(tmp_path) < 1.1 * params["frozen"].nbytes
    resumed = load(tmp_path, (on_meta(params), opt.init(on_meta(params))))
    assert all(
        x["frozen"].untyped_storage().nbytes() == 4
        for x in resumed[1]["slots"].values()
        if torch.is_tensor(x["frozen"])
    )
    expected = train(run, 3)
    assert_same(train(resumed, 3), expected)
    assert_same(train(load(tmp_path), 3), expected)


def test_a_tree_that_does_not_fit_is_told_everything_at_once(tmp_path):
    save(tmp_path, {"weight": torch.ones(2, 3), "b": torch.ones(2), "c": torch.ones(2), "n": 1, "bias": torch.ones(1)})
    like = {"wieght": Elsewhere(), "b": torch.ones(3), "c": torch.ones(2).half(), "n": torch.ones(()), "bias": None}
    with pytest.raises(Error) as caught:
        load(tmp_path, like)
    for words in ("'wieght' is missing", "match is 'weight'", "shape (3,) here", "torch.float16", "'n' is 1", "'bias'"):
        assert words in str(caught.value)


def edit_manifest(folder, change):
    found = json.loads((folder / "fpipe.json").read_text())
    change(found)
    (folder / "fpipe.json").write_text(json.dumps(found))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder, file: os.truncate(file, file.stat().st_size - 1), "0-0.safetensors is truncated"),
        (lambda folder, file: os.truncate(file, 0), "0-0.safetensors is truncated"),
        (lambda folder, file: file.unlink(), "0-0.safetensors: No such file"),
        (lambda folder, file: safetensors.torch.save_file({}, file), "0-0.safetensors lacks its part of 'w'"),
        (lambda folder, file: os.truncate(folder / "fpipe.json", 30), "fpipe.json is truncated"),
        (lambda folder, file: shutil.rmtree(folder), "no checkpoint at"),
        (lambda folder, file: edit_manifest(folder, lambda m: m.update(version=4)), "version 4"),
        (lambda folder, file: edit_manifest(folder, lambda m: m.update(data="..")), "not a data folder"),
        (lambda folder, file: edit_manifest(folder, lambda m: m.update(version=1)), "its checksum"),
        (lambda folder, file: edit_manifest(folder, lambda m: m.pop("checksum")), "damaged.*checksum"),
        (lambda folder, file: edit_manifest(folder, lambda m: m["leaves"]["w"].update(pieces=[])), "its checksum"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    save(tmp_path, {"w": torch.ones(9)})
    damage(tmp_path, next(tmp_path.glob("*/*.safetensors")))
    with pytest.raises(Error, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["leaves"]["params.w"].update(pieces=[]), "pieces of 'params.w'"),
        (lambda m: m["leaves"].pop("opt.step"), "different paths"),
        (lambda m: m["leaves"]["params.w"].update(shape=[3.0, 5.0]), "damaged"),
        (lambda m: m.update(tree={"dixt": []}), "damaged"),
    ],
)
def test_damage_to_the_first_format_is_named_too(tmp_path, change, message):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    edit_manifest(tmp_path, change)
    with pytest.raises(Error, match=message):
        load(tmp_path)


def test_no_flipped_bit_and_no_cut_changes_what_is_loaded(tmp_path):
    tree, rng = {"w": torch.arange(6.0).view(2, 3), "n": [torch.arange(3), 0.5], "step": 1200}, random.Random(0)
    save(tmp_path, tree)
    for file in (tmp_path / "fpipe.json", *tmp_path.glob("*/*")):
        good, refused = file.read_bytes(), 0
        flips = [good[:at] + bytes([byte ^ 1 << rng.randrange(8)]) + good[at + 1 :] for at, byte in enumerate(good)]
        for bad in flips + [good[:at] for at in range(0, len(good), 7)]:
            file.write_bytes(bad)
            try:
                assert_same(load(tmp_path, rng.choice([tree, None])), tree)
            except Error:
                refused += 1
        file.write_bytes(good)
        assert refused > len(good)


def swap(data, first, second, size):
    data[first : first + size], data[second : second + size] = data[second : second + size], data[first : first + size]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.__setitem__(-300_000, data[-300_000] ^ 128),
        lambda data: data.__setitem__(slice(-300_000, -300_000 + 8192), bytes(8192)),
        lambda data: swap(data, -300_000, -300_008, 8),
        lambda data: swap(data, -300_000, -300_000 - 4096, 4096),
        lambda data: swap(data, -300_000, -300_000 - 8 * 509, 8 * 509),
        lambda data: swap(data, -300_000, -300_000 - checksums.CHUNK_BYTES, checksums.CHUNK_BYTES),
    ],
    ids=["a bit", "lost pages", "words swapped", "pages swapped", "odd rows swapped", "chunks swapped"],
)
def test_damage_in_a_large_piece_is_found_by_those_who_read_that_part(tmp_path, damage):
    w = torch.arange(1 << 18, dtype=torch.float64).view(2, -1)
    save(tmp_path, {"w": w})
    (file,) = tmp_path.glob("*/*")
    damage(data := bytearray(file.read_bytes()))
    file.write_bytes(data)
    assert_same(load(tmp_path, {"w": part(w, 0, 3)}), {"w": part(w, 0, 3)})
    for like in (None, {"w": part(w, 2, 3)}, {"w": w.T.contiguous().T}):
        with pytest.raises(Error, match=r"0-0.safetensors is damaged.*'w@0,0'"):
            load(tmp_path, like)


@pytest.mark.parametrize("shape", [(1 << 21,), (1, 1 << 21), (2, 2, 1 << 19), (1 << 11, 1 << 10)])
def test_reading_a_part_of_a_piece_fetches_little_more_than_that_part(tmp_path, monkeypatch, shape):
    w, fetched, of_chunk = torch.arange(1 << 21, dtype=torch.float32).view(shape), [], checksums.of_chunk
    save(tmp_path, w)
    monkeypatch.setattr(checksums, "of_chunk", lambda chunk: fetched.append(len(chunk)) or of_chunk(chunk))
    assert_same(load(tmp_path, on_meta(part(w, 5, 13))), part(w, 5, 13))
    assert w.nbytes / 13 < sum(fetched) < w.nbytes / 4


def test_a_manifest_that_an_editor_laid_out_anew_reads_the_same(tmp_path):
    save(tmp_path, tree := {"w": torch.ones(2), "é": [0.1, math.inf]})
    text = json.dumps(json.loads((tmp_path / "fpipe.json").read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    (tmp_path / "fpipe.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert_same(load(tmp_path), tree)


def test_an_empty_container_gets_what_was_saved_there(tmp_path):
    w = torch.ones(3, requires_grad=True)
    trained, fresh = torch.optim.Adam([w], 0.1), torch.optim.Adam([w], 0.1)
    w.square().sum().backward()
    trained.step()
    tree = {"opt": trained.state_dict(), "log": [[2.5, ONE], (1,)], "by name": collections.OrderedDict(a=1), "no": []}
    save(tmp_path, tree)
    like = {"opt": fresh.state_dict(), "log": [[], ()], "by name": collections.OrderedDict(), "no": []}
    assert_same(load(tmp_path, like), tree)
    assert like["log"] == [[], ()] and not like["by name"] and not like["opt"]["state"]
    assert_same(load(tmp_path, {"log.0": [], "new": {}}), {"log.0": [2.5, ONE], "new": {}})
    assert load(tmp_path, {}).keys() == tree.keys()


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"log": [0]}, "'log' has 2 entries there, and 1 here"),
        ({"log": {}}, "'log' is an empty dict"),
        ({"log": collections.deque(maxlen=1)}, "'log' is an empty deque"),
        ({"flat": {}}, "'flat' is an empty dict"),
        ({"best": []}, "'best' is an empty list"),
        ({"named": collections.UserDict()}, "'named' is an empty UserDict"),
    ],
)
def test_a_container_that_would_drop_entries_is_refused(tmp_path, like, message):
    save(tmp_path, {"log": [2.5, 1.5], "flat.w": ONE, "best": 0.5, "named": {"a": 1}})
    with pytest.raises(Error, match=message):
        load(tmp_path, like)
    assert load(tmp_path, {"log": {1: 0}}) == {"log": {1: 1.5}}


def test_the_named_results_of_torch_come_back(tmp_path):
    save(tmp_path, tree := {"top": torch.eye(3).max(0)})
    assert_same(load(tmp_path, tree), tree)
    assert_same(load(tmp_path)["top"], {"values": torch.ones(3), "indices": torch.arange(3)})


ONE = torch.ones(4)


@pytest.mark.parametrize(
    ("trees", "message"),
    [
        ([{"a": Elsewhere()}], "'a' is on no process"),
        ([{"a": part(ONE, 0, 2)}], "parts of 'a'"),
        ([{"a": ONE}, {"a": ONE, "b": 1}], "'b' is not in the tree of process 0"),
        ([{"a": ONE}, {"a": ONE[:2]}], "'a' differs"),
        ([{"step": 1}, {"step": 2}], "'step' differs between processes: 1 and 2"),
        ([{"step": 1}, {"step": "1"}], "'step' differs between processes: 1 and '1'"),
        ([{"a": ONE}, {"a": ONE * 2}], "copies of 'a' differ"),
        ([{"a": torch.Generator().manual_seed(at).get_state()} for at in range(2)], "copies of 'a' differ"),
        ([{"a": 1}, {"a": object()}], "'a' is a object"),
        ([{"a": ONE.to("meta")}], "'a' is a meta"),
        ([{"a": ONE.to_sparse()}], "sparse"),
        ([{"a.b": 1, "a": {"b": 2}}], "Two leaves have the path 'a.b'"),
    ],
)
def test_a_tree_that_cannot_be_saved_is_refused_everywhere_and_costs_nothing(tmp_path, trees, message):
    save(tmp_path, {"old": ONE})
    before = sorted(tmp_path.rglob("*"))
    assert all(isinstance(error, Error) and message in str(error) for error in save_parts(tmp_path, trees))
    assert sorted(tmp_path.rglob("*")) == before
    assert_same(load(tmp_path), {"old": ONE})


def test_processes_that_do_not_share_the_folder_are_told(tmp_path):
    errors = save_parts([tmp_path / "a", tmp_path / "b"], [{"w": part(ONE, at, 2)} for at in range(2)])
    assert all("shared file system" in str(error) for error in errors)
    assert not list(tmp_path.glob("*/*"))


def test_other_files_are_never_touched_and_old_data_goes(tmp_path):
    others = [tmp_path / name for name in ("model.safetensors", "manifest.json", "fpipe-notes/x", "sub/fpipe.json")]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    for step in range(3):
        save(tmp_path, ONE * step)
    for path in (others[0], tmp_path / "sub"):
        with pytest.raises(Error, match="Cannot save"):
            save(path, ONE)
    assert [file.read_text() for file in others] == ["mine"] * 4
    (data,) = tmp_path.glob("*/*.safetensors")
    assert data.stat().st_mode == others[0].stat().st_mode


def test_separate_saves_to_one_folder_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: save(tmp_path, [ONE * at, at]), range(24)))
    tensor, at = load(tmp_path)
    assert torch.equal(tensor, ONE * at)


def at_step(step):
    return {"a": ONE * step, "b": ONE * step, "step": step}


def test_processes_load_copies_of_one_checkpoint_and_refuse_different_ones(tmp_path):
    def load_own(world):
        return load(tmp_path / str(world.process), None, world)

    for host in "012":
        save(tmp_path / host, at_step(1))
    for future in in_threads(3, load_own):
        assert_same(future.result(), at_step(1))
    for change, message in [
        (lambda: os.truncate(next(tmp_path.glob("2/*/*")), 9), r"\(process 2\).*truncated"),
        (lambda: save(tmp_path / "2", at_step(1) | {"b": -ONE}), "different checkpoints.*process 2"),
        (lambda: shutil.rmtree(tmp_path / "2"), r"\(process 2\).*no checkpoint"),
    ]:
        change()
        for future in in_threads(3, load_own):
            with pytest.raises(Error, match=message):
                future.result()


def test_a_save_leaves_the_data_of_a_running_load_and_the_next_removes_it(tmp_path, monkeypatch):
    save(tmp_path, at_step(1))
    read = files.read
    monkeypatch.setattr(files, "read", lambda *arguments: save(tmp_path, at_step(2)) or read(*arguments))
    assert_same(load(tmp_path), at_step(1))
    save(tmp_path, at_step(3))
    assert len(list(tmp_path.iterdir())) == 2


def test_without_locks_a_load_whose_data_is_removed_begins_again(tmp_path, monkeypatch):
    def flock(descriptor, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    def read_after_a_save(*arguments):
        if step := next(steps, None):
            save(tmp_path, at_step(step))
        read(*arguments)

    read, steps = files.read, iter([None, 2, None, 3])
    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(files, "read", read_after_a_save)
    save(tmp_path, at_step(1))
    assert_same(load(tmp_path), at_step(3))
    monkeypatch.setattr("fpipe.checkpoint.loading.ATTEMPTS", 3)
    steps = iter(range(4, 99))
    with pytest.raises(Error, match="all 3 attempts"):
        load(tmp_path)


FAULTS = """
import os, resource, signal, sys, torch
from fpipe.errors import Error
from fpipe.checkpoint import division, load, save

folder, division.FILE_BYTES = sys.argv[1], 4000

def tree(step):
    return {"step": step, "w": [torch.full((1000,), float(step)) for _ in range(3)], "text": "x" * 9000}

def attempt(step, prepare):
    if (child := os.fork()) == 0:
        prepare()
        try:
            save(folder, tree(step))
        except Error as error:
            os._exit(3 if "too large" in str(error) else 4)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    found = load(folder)
    assert all(torch.equal(a, b) for a, b in zip(found["w"], tree(found["step"])["w"], strict=True))
    print(code, int(found["step"] == step), len(os.listdir(folder)), flush=True)
    return code

def kill_at(count):
    calls = iter(range(count))
    def watch(frame, event, fn):
        if event == "c_call" and fn.__module__ in ("posix", "io", "safetensors._safetensors_rust"):
            if fn.__name__ not in ("fspath", "stat", "lstat") and next(calls, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)

save(folder, tree(0))
for limit in (100, 6000):  # the disk fills during a data file, then during the manifest
    attempt(-1, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
for count in range(1, 200):
    if attempt(count, lambda: kill_at(count)) == 0:
        break
"""


@pytest.mark.multiprocess
def test_a_full_disk_or_a_kill_at_any_system_call_leaves_a_whole_checkpoint(tmp_path):
    command = [sys.executable, "-c", FAULTS, str(tmp_path)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"})
    results = [tuple(map(int, line.split())) for line in output.stdout.splitlines()]
    assert results[:2] == [(3, 0, 2)] * 2
    assert {(code, new) for code, new, _ in results[2:-1]} == {(-signal.SIGKILL, 0), (-signal.SIGKILL, 1)}
    assert max(entries for _, _, entries in results) == 3
    assert results[-1] == (0, 1, 2)


def first_format():
    """The tree in the fixture. Two replicas saved it, with "w" sharded, and the optimizer had made one update."""
    w, frozen = torch.arange(15.0).view(3, 5), torch.arange(4).bfloat16()
    slots = {"momentum_buffer": {"w": torch.full((3, 5), 2.0), "frozen": torch.zeros(4, dtype=torch.bfloat16)}}
    state = {"step": 1, "counts": {"w": 1, "frozen": 0}, "slots": slots}
    return {
        "params": {"w": w - 1, "frozen": frozen},
        "opt": state,
        "notes": [("é", 0.5, True, None), {3: torch.tensor(7)}],
    }


def test_a_checkpoint_of_the_first_format_loads_and_trains_on():
    run = load(FIXTURES / "checkpoint-v1")
    assert_same(run, first_format())
    params, _ = optim.sgd(0.5, momentum=0.5).update({"w": torch.ones(3, 5), "frozen": None}, run["opt"], run["params"])
    assert torch.equal(params["w"], torch.arange(15.0).view(3, 5) - 2)


def test_a_save_replaces_a_checkpoint_of_the_first_format(tmp_path):
    shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    save(tmp_path, load(tmp_path))
    assert_same(load(tmp_path), first_format())
    assert json.loads((tmp_path / "fpipe.json").read_text())["version"] == 2
    assert len(list(tmp_path.iterdir())) == 2


def second_format():
    """The tree in the fixture. Two replicas saved it, with "w" sharded. "long" has two chunks."""
    return first_format() | {"long": (torch.arange(270_000) % 251).to(torch.uint8)}


def test_a_checkpoint_of_the_second_format_loads():
    assert_same(load(FIXTURES / "checkpoint-v2"), second_format())


@pytest.mark.parametrize("form", ["init", "meta", "shards", "saved again", "no like"])
def test_a_state_without_master_weights_resumes(tmp_path, form):
    """The fixture has format 1, and one update of SGD with momentum by gradients of 2, from `arange`."""
    folder, opt = FIXTURES / "checkpoint-v1-bfloat16", optim.sgd(2**-10, momentum=0.5)
    start = {"w": torch.arange(15.0).view(3, 5).bfloat16(), "gain": torch.tensor(0.0).half(), "wide": torch.arange(2.0)}
    start["frozen"] = torch.ones(4).bfloat16()
    own = (lambda tree: tree_map(lambda x: part(x, 1, 2), tree)) if form == "shards" else (lambda tree: tree)
    like = on_meta(start) if form == "meta" else own(start)
    if form == "saved again":
        save(tmp_path, load(folder))
        folder = tmp_path
    run = load(folder, None if form == "no like" else {"params": like, "opt": opt.init(like)})
    params, state = run["params"], run["opt"]
    for _ in range(64):  # each step is far below the spacing of bfloat16
        params, state = opt.update(own(tree_map(torch.ones_like, start)) | {"frozen": None}, state, params)
    expected = {name: (x.float() - 1 - 64 * 2 * 2**-10).to(x.dtype) for name, x in start.items()}
    assert_same(params, own(expected | {"frozen": start["frozen"]}))
    if form != "shards":  # of which this process has only one
        save(tmp_path, state)
        assert_same(load(tmp_path, opt.init(like))["masters"], state["masters"])


def test_a_named_result_of_torch_in_the_first_format_loads():
    assert_same(load(FIXTURES / "checkpoint-v1-bfloat16")["top"], (torch.ones(3), torch.arange(3)))


def test_only_an_optimizers_state_may_lack_leaves_or_be_narrower(tmp_path):
    save(tmp_path, {"slots": {"w": ONE.bfloat16()}, "step": 1})
    with pytest.raises(Error, match=r"(?s)'masters.w' is missing.*'slots.w' is a torch.bfloat16"):
        load(tmp_path, {"slots": {"w": ONE}, "masters": {"w": ONE}})
