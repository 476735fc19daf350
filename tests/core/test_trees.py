"""The paths of a tree's leaves."""

from collections import namedtuple

from fpipe.core.trees import flatten


def test_equal_keys_that_print_differently_keep_their_own_paths():
    assert [flatten({key: 0})[1].paths() for key in (1, True, 1.0)] == [["1"], ["True"], ["1.0"]]


def test_a_path_has_the_names_of_a_named_tuples_fields():
    pair = namedtuple("Pair", "left right")
    assert flatten({"a": [pair(0, None), (0,)]})[1].paths() == ["a.0.left", "a.0.right", "a.1.0"]
