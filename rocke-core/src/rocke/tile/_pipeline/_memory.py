"""Where a pipeline's buffers lie in shared memory.

    | TMA's stages | the waves' own stages, overlay upon overlay, or else scratch | mbarriers |

Within each part the groups follow each other, and within a group the stages do.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from rocke.target import Target
from rocke.tile._addressing import MAX_ACCESS_BYTES
from rocke.tile._pipeline._load import Load
from rocke.tile._pipeline._tma import MBARRIER_BYTES

_ALIGNMENT = 128


class Memory:
    """Offsets and sizes, in bytes.

    Attributes:
        starts: Of each load, where each of its stages begins.
        scratch: The waves' own part.
        mbarriers: Of each group that goes by TMA, where its mbarriers begin.
    """

    def __init__(
        self,
        target: Target,
        loads: Mapping[str, Load],
        together: Sequence[Sequence[str]],
        scratch_bytes: int,
    ) -> None:
        self.alignment = target.tensor_copy.period if target.tensor_copy else _ALIGNMENT
        self._loads, self.starts = loads, {name: list[int]() for name in loads}
        group_of = {name: tuple(group) for group in together for name in group}
        groups = dict.fromkeys(group_of.get(x, (x,)) for x in loads if loads[x].tile_bytes)
        by_tma = [group for group in groups if loads[group[0]].route == "tma"]
        own = [group for group in groups if group not in by_tma]

        first = self._place(by_tma, 0)
        overlays = {loads[group[0]].overlay for group in own}
        ends = (self._place([x for x in own if loads[x[0]].overlay == n], first) for n in overlays)
        self.scratch = range(first, max([first + scratch_bytes, *ends]))
        self.bytes, self.mbarriers = self.scratch.stop, {}
        for group in by_tma:
            self.mbarriers[group] = self.bytes + -self.bytes % MBARRIER_BYTES
            self.bytes = self.mbarriers[group] + 2 * loads[group[0]].stages * MBARRIER_BYTES

    def _place(self, groups: Sequence[Sequence[str]], at: int) -> int:
        """Lays the groups out from `at` on, and gives their end."""
        for group in groups:
            for name in list(group) * self._loads[group[0]].stages:
                load = self._loads[name]
                at += -at % (MAX_ACCESS_BYTES if load.reader else self.alignment)
                self.starts[name].append(at)
                at += load.tile_bytes
        return at
