"""Sampling, and the masks of its filters.

Each parameter of a filter is a number, or an array that broadcasts to the logits' leading axes.
"""

from __future__ import annotations

import secrets
from typing import Any

from rocke import ArgumentError, UnsupportedError
from rocke.family import ArrayLike
from rocke_family_norm._sampling import _draw
from rocke_family_norm._sampling._mask import mask_logits


def sample(
    logits: ArrayLike,
    *,
    temperature: ArrayLike | float | None = None,
    top_k: ArrayLike | int | None = None,
    top_p: ArrayLike | float | None = None,
    min_p: ArrayLike | float | None = None,
    seed: ArrayLike | int | None = None,
    offset: ArrayLike | int | None = None,
    arch: str | None = None,
) -> ArrayLike:
    """An int32 token for each row of `logits` [..., V], drawn from `softmax(logits / temperature)`.

    The filters apply in the order min-p, top-k, top-p, and each keeps the ties at its cut. A logit
    of -inf or NaN is never drawn, and a row of nothing else gives 0.

    Args:
        temperature: 0 gives the first of the largest logits.
        top_k: Keeps that many of the largest. Outside 1 to V - 1, it keeps all.
        top_p: Keeps the fewest of the largest that have that share of what the others kept.
        min_p: Keeps the tokens that are at least that share as likely as the likeliest.
        seed: 64 bits, by default fresh ones. With one seed, the rows draw independently. With an
            array of one for each row, a row's token does not depend on its batch or its place.
        offset: 64 bits, such as the step's number. Each gives another draw from the same seed.
    """
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    return _draw.sample(
        logits, temperature=temperature, **filters, seed=_bits(seed), offset=offset, arch=arch
    )


def apply_top_k_top_p(
    logits: ArrayLike,
    k: ArrayLike | int | None,
    p: ArrayLike | float | None,
    *,
    arch: str | None = None,
) -> ArrayLike:
    """A copy of `logits` [..., V], with -inf for what top-k and then top-p reject, as vLLM's.

    Top-k keeps all that equal the k-th largest. Top-p then drops the least likely while their share
    is at most `1 - p`, but never the last. Of equal logits, it drops the lower tokens first.
    """
    return mask_logits(logits, k=k, p=p, arch=arch)


def apply_min_p(
    logits: ArrayLike, min_p: ArrayLike | float | None, *, arch: str | None = None
) -> ArrayLike:
    """A copy of `logits`, with -inf where a probability is under `min_p` of its row's largest."""
    return mask_logits(logits, min_p=min_p, arch=arch)


def top_k_top_p_sampling_from_logits(
    logits: ArrayLike,
    top_k: ArrayLike | int,
    top_p: ArrayLike | float,
    indices: ArrayLike | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: None = None,
    check_nan: bool = False,
    seed: ArrayLike | int | None = None,
    offset: ArrayLike | int | None = None,
    max_top_k: int | None = None,
    *,
    arch: str | None = None,
) -> ArrayLike:
    """`sample`, with FlashInfer's arguments. Both filters keep the ties at their cuts.

    Args:
        indices: For each token, its row of `logits`. The tokens then have its shape and its type.
            As in FlashInfer, `top_k` and `top_p` have a value for each row of `logits`. They may
            have one for each token if that is another count, and `seed` and `offset` always do.
        filter_apply_order: With "joint", `top_p` is a share of the whole row, not of its top k.
        deterministic, max_top_k: Hints, which change nothing.
        generator, check_nan: Refused. Only the namesake in rocke-torch takes a generator.
        seed: As in FlashInfer, rows draw independently even if an array gives them equal seeds.
    """
    options = _flashinfer(filter_apply_order, generator, check_nan, seed, offset)
    return _draw.sample(logits, top_k=top_k, top_p=top_p, indices=indices, **options, arch=arch)


def top_k_top_p_sampling_from_probs(
    probs: ArrayLike,
    top_k: ArrayLike | int,
    top_p: ArrayLike | float,
    indices: ArrayLike | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: None = None,
    check_nan: bool = False,
    seed: ArrayLike | int | None = None,
    offset: ArrayLike | int | None = None,
    return_valid: bool = False,
    max_top_k: int | None = None,
    *,
    arch: str | None = None,
) -> ArrayLike:
    """Likewise, from probabilities. They need not add up to 1, and only positive ones are drawn.

    `return_valid` is refused.
    """
    if return_valid:
        raise UnsupportedError("return_valid is not supported; a row with no probability gives 0")
    options = _flashinfer(filter_apply_order, generator, check_nan, seed, offset)
    return _draw.sample(
        probs, top_k=top_k, top_p=top_p, indices=indices, from_probs=True, **options, arch=arch
    )


def _bits(seed: Any) -> Any:
    """A seed as the kernels take it. Those are signed, but torch's run up to 2**64."""
    if seed is None:
        return secrets.randbits(63)
    is_unsigned = type(seed) is int and 2**63 <= seed < 2**64
    return seed - 2**64 if is_unsigned else seed


def _flashinfer(
    order: str, generator: None, check_nan: bool, seed: Any, offset: Any
) -> dict[str, Any]:
    if order not in ("top_k_first", "joint"):
        raise ArgumentError(f"filter_apply_order is {order!r:.40}; pass 'top_k_first' or 'joint'")
    if generator is not None:
        raise UnsupportedError("generator is not supported; pass a seed, or use rocke_torch's")
    if check_nan:
        raise UnsupportedError("check_nan is not supported, as it would wait for the device")
    return {"joint": order == "joint", "seed": _bits(seed), "offset": offset, "row_step": 1}
