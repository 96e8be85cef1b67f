"""What a tuner needs of the core: shapes, their legal specs, a device to try them on, and tables.

`rocke-tune` is written on this module. Following a table needs only `rocke.plugin.tuning_table`.
"""

from rocke._compile._compiler import find_toolchain
from rocke._dispatch._choice import family_of
from rocke._dispatch._points import Point, points_for
from rocke._dispatch._shapes import key_of, shape_line, shape_of
from rocke._runtime._devices import emulator_for, local_target, matching_gpu
from rocke._shape_files import read_shapes
from rocke.plugin._table import dump_entries, read_entries

__all__ = [
    "Point", "dump_entries", "emulator_for", "family_of", "find_toolchain", "key_of",
    "local_target", "matching_gpu", "points_for", "read_entries", "read_shapes", "shape_line",
    "shape_of",
]  # fmt: skip
