"""The values of attention's schedule fields, and a few specs that have every pair of them."""

import functools
import itertools
import random

import rocke
from rocke_family_attention import AttentionRequest

FLAGS = ("lazy", "persistent")


def schedule_fields(arch):
    return {
        "atom": [16, 64] if arch == "sm90" else [16, 32],
        "waves": [2, 4] if arch != "sm90" else [4, 8],
        "tile_q": [128, 256] if arch == "sm90" else [64, 128],
        "tile_k": [64, 128] if arch == "sm90" else [32, 64],
        "splits": [1, 2],
        "k_buffers": [0, 1, 2, 3],
        "v_buffers": [0, 1, 2, 3],
        "k_slices": [1, 2] if arch == "sm90" else [1, 2, 4],
        "queries": ["direct", "registers", "lds"],
        "banks": ["swizzled", "padded"],
        **{
            name: [False, True]
            for name in ("direct", "early_v", "staggered", "interleave", "mask_free", *FLAGS)
        },
        "lean": [False, True],
    }


def producer_fields(arch):
    return {
        **{name: [True] for name in ("producer", "direct", "staggered")},
        "atom": [64],
        "waves": [4, 8],
        "tile_q": [128, 256],
        "tile_k": [64, 128],
        "splits": [1, 2],
        "k_buffers": [1, 2, 3],
        "v_buffers": [1, 2, 3],
        "queries": ["lds"],
        **{
            name: [False, True]
            for name in ("early_v", "interleave", "mask_free", "pingpong", *FLAGS)
        },
    }


def banded(arch):
    """Each walk has both edges of the band, whole tiles between them, and a ragged end."""
    sizes = {"batch": 1, "nhead_q": 3, "nhead_k": 1, "seqlen_q": 50, "seqlen_k": 431, "hdim_q": 128}
    band = {"window_left": 330, "window_right": 7}
    return AttentionRequest(**sizes, **band, hdim_v=64, dtype="bf16", inputs="lse", arch=arch)


@functools.cache
def covering(arch, kind=schedule_fields):
    """Legal specs, and the pairs of values for which none was found."""
    fields, choose = kind(arch), random.Random(0)
    settings = [(name, value) for name, values in fields.items() for value in values]
    missing = {pair for pair in itertools.combinations(settings, 2) if pair[0][0] != pair[1][0]}

    def pairs(schedule):
        return set(itertools.combinations(schedule.items(), 2))

    def is_legal(schedule):
        try:
            return bool(rocke.dispatch(banded(arch), spec=schedule))
        except rocke.SpecError:
            return False

    specs, refused = [], set()
    while missing:
        pair = min(missing, key=repr)
        drawn = [
            {name: choose.choice(values) for name, values in fields.items()} | dict(pair)
            for _ in range(100)
        ]
        drawn.sort(key=lambda schedule: -len(pairs(schedule) & missing))
        if best := next(filter(is_legal, drawn), None):
            specs.append(best)
            missing -= pairs(best)
        else:
            refused.add(pair)
            missing.remove(pair)
    return specs, refused
