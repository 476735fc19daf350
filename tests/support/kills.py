"""What a kill would leave in a folder, at each operation on files."""

import os
import shutil
from functools import partial

import pytest

CHANGES = "mkdir", "rmdir", "link", "symlink", "unlink", "rename", "replace"


def states_left_by(action, folder, place):
    """Runs `action`, and returns copies of `folder` in `place`: one before each operation, and one at the end."""
    states, copying = [], []

    def keep():
        copying.append(True)
        states.append(shutil.copytree(folder, place / str(len(states)), symlinks=True))
        copying.clear()

    def watched(operation, *args, **kwargs):
        if not copying:
            keep()
        return operation(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, partial(watched, getattr(os, name)))
        action()
    keep()
    return states


def contents(folder):
    """The bytes of each file that a reader finds, without hidden ones."""
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes().decode("latin-1") for name, path in paths.items() if not name.startswith(".")}
