"""Reads the arguments of other libraries' attention functions, for these and for a framework's ops.

It imports no framework, and `torch.compile` can trace all of it.
"""

from __future__ import annotations

import math
from typing import Any

from rocke import ArgumentError, UnsupportedError
from rocke_family_attention._flex_mask import is_flex_mask, read_flex_mask

__all__ = [
    "FEATURES", "flag", "flash_settings", "integer", "read_blocks", "refuse_features",
    "require_packed", "scalar",
]  # fmt: skip

_BLOCK_SIZE = 128

FEATURES = {
    "mm_prefix_range": ("ranges of tokens that see each other both ways",),
    "rswa_prefix_lens": ("a prefix that is seen beyond the window",),
    "rswa_window": ("a prefix that is seen beyond the window",),
    "use_alibi_sqrt": ("ALiBi by the square root of the distance", False),
    "chunk_lookback": ("attention in chunks", -1),
    "kv_quant_mode": ("a cache that is not in 16 bits, or in fp8 with descales", 0, 1),
    "k_scale_cache": ("a scale for each token",),
    "v_scale_cache": ("a scale for each token",),
    "q_scales": ("fp4 queries",),
    "shuffled_kv_cache": ("a cache in AITER's shuffled layout", False),
    "skip_reduce": ("the parts of a split, unmerged", False),
}
"""What each keyword asks for, and then the values besides None that ask for nothing."""


def scalar(name: str, value: Any) -> Any:
    """The number in an array with no axes, for which a device is waited for. Else the value."""
    if not _is_array(value):
        return value
    if getattr(value, "requires_grad", False):
        raise ArgumentError(f"{name} requires a gradient, but is read as a number; detach it")
    return value if value.ndim else value.item()


def integer(name: str, value: Any) -> Any:
    """A size, which may be symbolic or in an array of one element. None stays None."""
    if _is_array(value) and math.prod(value.shape) == 1:
        value = value.item()
    if value is None or isinstance(value, int):
        return value
    if _is_array(value) or not hasattr(value, "__index__"):
        raise ArgumentError(f"{name} is {value!r:.40}; pass an integer")
    return value


def _is_array(value: object) -> bool:
    """`torch.compile` can tell the type of a symbolic number, but not its attributes."""
    return value is not None and not isinstance(value, (int, float)) and hasattr(value, "ndim")


def _has_axes(value: Any) -> bool:
    return _is_array(value) and value.ndim > 0


def flag(name: str, value: Any) -> bool:
    """True or False. An array with axes, such as a flag for each sequence, is refused."""
    if not isinstance(value, bool) and (_has_axes(value) or value not in (False, True)):
        raise ArgumentError(f"{name} is {value!r:.40}; pass True or False")
    return bool(value)


def flash_settings(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any
) -> tuple[float | None, bool, tuple[int, int], float]:
    """The four as plain numbers. The window may be an array of two. None is no limit, or no cap."""
    softcap = 0.0 if softcap is None else scalar("softcap", softcap)
    return (
        scalar("softmax_scale", softmax_scale),
        flag("causal", causal),
        _sides(window_size),
        softcap,
    )


def _sides(window_size: Any) -> tuple[int, int]:
    if window_size is None:
        return -1, -1
    try:
        left, right = window_size.tolist() if _is_array(window_size) else window_size
    except (TypeError, ValueError):
        raise ArgumentError(f"window_size is {window_size!r}; pass (left, right)") from None
    return (
        -1 if left is None else integer("window_size", left),
        -1 if right is None else integer("window_size", right),
    )


def require_packed(name: str, array: Any, *lead: str) -> None:
    """`qkv` or `kv` must have the axes `lead`, one for its letters, the heads and the features."""
    shape = tuple(getattr(array, "shape", ()))
    if len(shape) != len(lead) + 3 or shape[-3] != len(name):
        raise ArgumentError(
            f"{name} is a {type(array).__name__} of shape {shape}, but needs "
            f"({', '.join(lead)}, {len(name)}, heads, features)"
        )


def refuse_features(**keywords: Any) -> None:
    """Raises `UnsupportedError` if one of these keywords of `unified_attention` is in use."""
    for name, value in keywords.items():
        feature, *unused = FEATURES[name]
        if value is not None and (_has_axes(value) or value not in unused):
            raise UnsupportedError(
                f"{name} is {value!r:.40}, which asks for {feature}; rocKE does not "
                "implement that, so leave it out, or use the original function for this layer"
            )


def read_blocks(
    query: Any, key: Any, block_mask: Any, block_size: Any, attn_mask: Any
) -> tuple[Any, tuple[int, int], Any]:
    """The last three arguments as an array, a pair and an array, also for a `BlockMask`."""
    sizes = block_size.tolist() if _is_array(block_size) else block_size
    if sizes is not None:
        sizes = tuple(sizes) if isinstance(sizes, tuple | list) else (sizes, sizes)
        if len(sizes) != 2:
            raise ArgumentError(f"block_size is {block_size!r}; pass (queries, keys), or one")
        sizes = integer("block_size", sizes[0]), integer("block_size", sizes[1])
    if not is_flex_mask(block_mask):
        return block_mask, sizes or (_BLOCK_SIZE, _BLOCK_SIZE), attn_mask
    own = tuple(block_mask.BLOCK_SIZE)
    if sizes is not None and sizes != own:
        raise ArgumentError(f"block_size is {sizes}, but the BlockMask's is {own}; leave it out")
    if attn_mask is not None:
        raise ArgumentError("a BlockMask takes no attn_mask beside it; put that in its mask_mod")
    kept, mask = read_flex_mask(block_mask, query, key)
    return kept, own, mask
