"""Every built-in schedule by its name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from fpipe.programs.schedule import Schedule
from fpipe.schedules.looped import gpipe, interleaved, interleaved_zb, looped_bfs, one_f_one_b, zb_h1, zb_h2
from fpipe.schedules.v_shaped import dualpipe_v, v_half, v_min, zbv

_ALL = gpipe, one_f_one_b, zb_h1, zb_h2, looped_bfs, interleaved, interleaved_zb, zbv, v_half, v_min, dualpipe_v
BY_NAME: Mapping[str, Callable[..., Schedule]] = MappingProxyType({build.__name__: build for build in _ALL})
