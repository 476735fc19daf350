"""A replacement that is stopped at any file operation leaves the old files or the new ones."""

import os
import shutil
import subprocess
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


def test_a_copy_that_followed_the_links_of_a_killed_one_loses_nothing(tmp_path, monkeypatch):
    write(folder := tmp_path / "model", OLD)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for state in states_left_by(lambda: replace(folder, WRITTEN), folder, tmp_path / "states"):
        subprocess.run(["cp", "-rL", state, copy := tmp_path / state.name], capture_output=True, check=False)
        replace(copy)
        assert_ordinary(copy, contents(state))


def test_the_draft_of_a_folder_that_was_made_since_is_removed(tmp_path):
    (place := tmp_path / "place").mkdir()
    states = states_left_by(lambda: replace(place / "model", WRITTEN), place, tmp_path / "states")
    assert any(list(state.glob(".*/new/weights")) for state in states)
    for state in states:
        write(state / "model", OLD)
        replace(state / "model", WRITTEN)
        assert_ordinary(state, {f"model/{name}": text for name, text in NEW.items()})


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


def test_a_folder_that_is_made_meanwhile_gets_the_files(tmp_path):
    with ExitStack() as stack:
        replacement = Replacement.begin(folder := tmp_path / "model", ["config"], stack)
        write(replacement.draft, WRITTEN)
        write(folder, OLD)
        with pytest.raises(fp.Error, match="Another job"):
            replace(folder, WRITTEN)
        replacement.commit(["obsolete"])
    assert_ordinary(tmp_path, {f"model/{name}": text for name, text in NEW.items()})
