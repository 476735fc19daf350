"""Schedules: functions from sizes or costs to programs. None imports torch."""

from fpipe.schedules.looped import gpipe, interleaved, interleaved_zb, looped_bfs, one_f_one_b, zb_h1, zb_h2
from fpipe.schedules.v_shaped import zbv

__all__ = ["gpipe", "interleaved", "interleaved_zb", "looped_bfs", "one_f_one_b", "zb_h1", "zb_h2", "zbv"]
