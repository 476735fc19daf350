"""Schedules: functions from sizes or costs to programs. None imports torch."""

from fpipe.schedules.catalog import BY_NAME
from fpipe.schedules.looped import gpipe, interleaved, interleaved_zb, looped_bfs, one_f_one_b, zb_h1, zb_h2
from fpipe.schedules.search import search
from fpipe.schedules.steer import reorder
from fpipe.schedules.v_shaped import dualpipe_v, v_half, v_min, zbv

__all__ = [
    "BY_NAME",
    "dualpipe_v",
    "gpipe",
    "interleaved",
    "interleaved_zb",
    "looped_bfs",
    "one_f_one_b",
    "reorder",
    "search",
    "v_half",
    "v_min",
    "zb_h1",
    "zb_h2",
    "zbv",
]
