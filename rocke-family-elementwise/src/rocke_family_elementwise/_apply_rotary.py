"""Rotary embedding as transformers has it: out of place, by each token's own cosines and sines."""

from __future__ import annotations

from typing import Any

import numpy as np

from rocke import ArgumentError
from rocke.dsl import Tensor, Tile, i32, u32
from rocke.expr import Condition
from rocke.family import (
    Binding,
    Constant,
    DType,
    Flag,
    In,
    Option,
    Out,
    Signature,
    Size,
    broadcast_to,
    family,
    read_integer,
)  # fmt: skip
from rocke.rows import FLOATS
from rocke_family_elementwise._heads import (
    MOST_HEAD_SIZE,
    MOST_HEADS,
    Head,
    HeadTiling,
    heads_per_thread,
    tiles_of,
)


class ApplyRotaryRequest(Signature, arguments="q k cos sin"):
    """Rotary embedding of queries and keys by given cosines and sines, or its gradient."""

    q_heads = Size(at_most=MOST_HEADS)
    k_heads = Size(at_most=MOST_HEADS)
    head_size = Constant(at_most=MOST_HEAD_SIZE, option=False)
    rotary_dim = Constant(head_size, at_least=2, option=False, help="The columns that rotate")
    is_neox = Flag(True, help="Pair i with i + rotary_dim / 2, or else 2i with 2i + 1")
    backward = Flag(False, help="Apply the transposed matrix, as the gradient does")
    unsqueeze_dim = Option(int)
    q = In("batch seq q_heads head_size", dtypes=FLOATS)
    k = In("batch seq k_heads head_size", dtype=q.dtype)
    table_dtype = DType(FLOATS, q.dtype, help="Of cos and sin")
    cos = In("batch seq rotary_dim", dtype=table_dtype)
    sin = In("batch seq rotary_dim", dtype=table_dtype)
    q_out = Out("batch seq q_heads head_size", dtype=q.dtype, whole=True)
    k_out = Out("batch seq k_heads head_size", dtype=q.dtype, whole=True)
    tokens = Size(q.size("batch") * q.size("seq"), hidden=True)
    group = heads_per_thread(q_heads, head_size, rotary_dim)
    head_tiles = tiles_of(group, q_heads, k_heads)
    has_pairs = Condition(
        (rotary_dim % 2 == 0) & (rotary_dim <= head_size),
        "cos and sin have {rotary_dim} columns; they need an even count, up to {head_size}",
    )

    @classmethod
    def arrange(cls, call: Binding) -> None:
        q, cos = call.array("q"), call.array("cos")
        rank, given = len(q.shape), call.given.get("unsqueeze_dim", -2)
        if rank not in (3, 4) or not 0 < len(cos.shape) < rank:
            raise ArgumentError(
                f"q is {q.shape} and cos {cos.shape}; q needs 3 or 4 axes, cos fewer"
            )
        spread = len(cos.shape) + 1
        axis = read_integer("unsqueeze_dim", given, -spread, spread - 1) % spread + rank - spread
        if axis == rank - 1:
            raise ArgumentError(f"unsqueeze_dim is {given}; it must give cos the axis of q's heads")
        order = [*(n for n in range(rank - 1) if n != axis), axis, rank - 1]
        k = call.shaped("k", *(None if n == axis else size for n, size in enumerate(q.shape)))
        arrays = {"q": q, "k": k}
        arrays |= {
            f"{name}_out": call.result(f"{name}_out", x.shape, x.dtype)
            for name, x in arrays.items()
        }
        for name, x in arrays.items():
            call.tensors[name] = x.view([x.shape[n] for n in order], [x.strides[n] for n in order])
        *lead, q_heads, head_size = call.tensors["q"].shape
        rotary_dim = call.shaped("sin", *cos.shape).shape[-1]
        for name in "cos", "sin":
            call.tensors[name] = broadcast_to(name, call.array(name), (*lead, rotary_dim))
        call.sizes |= dict(zip(("batch", "seq"), (1, *lead)[-2:], strict=True))
        call.sizes |= {"q_heads": q_heads, "k_heads": k.shape[axis]}
        call.sizes |= {"head_size": head_size, "rotary_dim": rotary_dim}


apply_rotary = family("apply_rotary", ApplyRotaryRequest, HeadTiling, is_pure=True)


@apply_rotary.kernel
def kernel(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor, seq: Tile,
    q_heads: Tile, k_heads: Tile, head_size: int, rotary_dim: int, is_neox: bool, backward: bool,
    group: int, config: HeadTiling,
) -> None:  # fmt: skip
    head = Head(config, q.dtype, head_size, rotary_dim, is_neox, group=group)
    first_token, tile = head.grid("head_tiles")

    def rotate(x: Tensor, out: Tensor, tile: Tile, heads: Tile) -> None:
        token, own = head.locate(first_token, tile, heads)
        batch = (token.to(u32) // seq.to(u32)).to(i32)
        at = batch, token - batch * seq, own
        pieces = head.load(x, *at)
        cosines, sines = (head.pairs(head.load(table, *at[:2])) for table in (cos, sin))
        sines = (-sines[1], -sines[0]) if backward else sines
        head.store(out, at, head.rotated(pieces, cosines, sines))

    if tile < (q_tiles := head.tiles(q_heads)):
        rotate(q, q_out, tile, q_heads)
    else:
        rotate(k, k_out, tile - q_tiles, k_heads)


@apply_rotary.candidate
def by_heads(problem: type[ApplyRotaryRequest], target: Any) -> HeadTiling:
    """Takes tiles of whole heads."""
    return HeadTiling.usual(problem.head_size)


@apply_rotary.reference(
    cases=[
        ApplyRotaryRequest(
            batch=3, seq=2, q_heads=3, k_heads=2, head_size=9, rotary_dim=6, is_neox=False,
            backward=True, table_dtype="fp32",
        ),
        ApplyRotaryRequest(batch=2, seq=9, q_heads=4, k_heads=1, head_size=128, dtype="bf16"),
    ]
)  # fmt: skip
def reference(
    q: Any, k: Any, cos: Any, sin: Any, rotary_dim: int, is_neox: bool, backward: bool
) -> Any:
    quarter_turn, same = np.array([[0, 1], [-1, 0]]), np.eye(rotary_dim // 2)
    turn = np.kron(quarter_turn, same) if is_neox else np.kron(same, quarter_turn)

    def rotated(x: Any) -> Any:
        own, sines = x[..., :rotary_dim], sin[:, :, None]
        own = own * cos[:, :, None] + ((own * sines) @ turn.T if backward else own @ turn * sines)
        return np.concatenate([own, x[..., rotary_dim:]], -1)

    return rotated(q), rotated(k)
