"""A replacement that is stopped at any file operation leaves the old files or the new ones."""

import os
import shutil
from contextlib import ExitStack

import pytest
from kills import contents, states_left_by

import fpipe as fp
from fpipe.checkpoint.replacing import Replacement

OLD = {"config": "old", "weights": "old", "obsolete": "old", "sub/config": "old", "own": "user's", "sub/own": "user's"}
WRITTEN = {"config": "new", "weights": "new", "index": "new", "sub/config": "new", "more/config": "new"}
NEW = WRITTEN | {"own": "user's", "sub/own": "user's"}


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def replace(folder, texts=None):
    with ExitStack() as stack:
        replacement = Replacement.begin(folder, ["config"], stack)
        if texts:
            write(replacement.draft, texts)
            replacement.commit(["obsolete"])


def refuse(*args, **kwargs):
    raise PermissionError("Operation not permitted")


def assert_ordinary(folder, expected):
    assert contents(folder) == expected
    assert not any(path.is_symlink() or path.name.startswith(".") for path in folder.rglob("*"))


@pytest.mark.parametrize("lacks", [[], ["link"], ["link", "symlink"]])
def test_a_kill_at_any_point(lacks, tmp_path, monkeypatch):
    write(folder := tmp_path / "model", OLD)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with monkeypatch.context() as patch:
        for name in lacks:
            patch.setattr(os, name, refuse)
        states = states_left_by(lambda: replace(folder, WRITTEN), folder, tmp_path / "states")
    assert_ordinary(folder, NEW)
    outcomes = []
    for state in states:
        before = contents(state)
        replace(state)  # which only tidies up
        assert_ordinary(state, after := NEW if contents(state) != OLD else OLD)
        outcomes.append(after is NEW)
        if "symlink" not in lacks:
            assert before == after
        elif any(name.endswith("config") for name in before):  # The files beside a config are all of its own age.
            age = next(text for name, text in before.items() if name.endswith("config"))
            assert before.items() <= (whole := OLD if age == "old" else NEW).items()
            assert all(name.endswith("config") for name in whole.keys() - before.keys())
    assert outcomes == sorted(outcomes) and not outcomes[0] and outcomes[-1]


def test_links_are_replaced_and_their_targets_kept(tmp_path):
    write(tmp_path / "blobs", OLD)
    shutil.copytree(tmp_path / "blobs", folder := tmp_path / "model")
    (folder / "weights").unlink()
    (folder / "weights").symlink_to("../blobs/weights")
    replace(folder, WRITTEN)
    assert_ordinary(folder, NEW)
    assert contents(tmp_path / "blobs") == OLD


def test_a_second_writer_is_refused(tmp_path):
    with ExitStack() as stack:
        Replacement.begin(tmp_path, [], stack)
        with pytest.raises(fp.Error, match="Another job"):
            replace(tmp_path, WRITTEN)
    assert not any(tmp_path.iterdir())
