"""Packed sequences: the rows that each one has, and the clearing of the rows that none has."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from rocke.ir import f32, i1, i32, i64
from rocke.lang import (
    Value,
    any_lane,
    block_id,
    const,
    current_target,
    lane_id,
    loop,
    minimum,
    wave_id,
    when,
    where,
)
from rocke_family_attention._kernels._parameters import Parameters
from rocke_family_attention._signature._forward import TENSORS
from rocke_family_attention._signature._tensors import MAX_SIZE, primal


def saturated(size: Value) -> Value:
    """An i64 that is not negative, as an i32."""
    return minimum(size, 2**31 - 1).to(i32)


def packed_rows(
    parameters: Parameters, side: str, batch: Value, *, is_uniform: bool = True
) -> tuple[Value, Value]:
    """The first row of a sequence's queries (`q`) or keys (`k`), and how many rows it has.

    They lie within the tensor whatever the offsets are. Falling or negative offsets give none.
    """
    read = parameters.read_uniform if is_uniform else parameters.read
    first, end = (read(f"cu_seqlens_{side}", b=batch + step) for step in (0, 1))
    if side == "q" or "block_table" not in parameters:
        end = minimum(end, saturated(parameters.size(side, side)))
    is_idle = (first < 0) | (end < first)
    most = MAX_SIZE // parameters.spec.group if side == "q" else MAX_SIZE
    return where(is_idle, 0, first), where(is_idle, 0, minimum(end - first, most))


def clear_results(parameters: Parameters, threads: int) -> None:
    """In the forward pass, the workgroups from the argument `workgroups` on do the clearing.

    The clearing comes first in a kernel. After the products it would keep its arguments in
    scalar registers throughout, and ptxas would not use its uniform ones.
    """
    if "cu_seqlens_q" not in parameters:
        return
    results = {"out": parameters.fact("keeps_out") == 0}
    results |= {"lse": const(True, i1)} if "lse" in parameters else {}
    workgroup = block_id() - parameters.fact("workgroups")
    when(workgroup >= 0, lambda: clear_leftovers(parameters, "q", results, workgroup, threads))


def clear_leftovers(
    parameters: Parameters, side: str, results: Mapping[str, Value], workgroup: Value, threads: int
) -> None:
    """Writes zeros to the rows, of the first `total_q` or `total_k`, that are in no sequence.

    No other workgroup writes those, so this can run beside the ones that compute the rest.

    Args:
        results: The tensors, each with whether it is to be cleared.
        workgroup: This one's number, of the argument `clearing_workgroups`.
    """
    batch, lanes = parameters.fact("batch"), current_target().wave_size

    def any_sequence(count: Value, test: Callable[[Value, Value, Value], Value]) -> Value:
        def step(b: Value, found: Value) -> Value:
            b = minimum(b + lane_id(), count - 1)
            return found | any_lane(test(b, *packed_rows(parameters, side, b, is_uniform=False)))

        return loop(count, step, const(False, i1), step=lanes)

    def offset(b: Value | int) -> Value:
        return parameters.read(f"cu_seqlens_{side}", b=b)

    # Usually the sequences follow each other from row 0, and only what comes after them is left.
    has_gaps = (offset(0) != 0) | any_sequence(
        batch, lambda b, first, count: (first != offset(b)) | (first + count != offset(b + 1))
    )

    def clear(row: Value, _: None) -> None:
        is_taken = any_sequence(
            where(has_gaps, batch, 0),
            lambda _, first, count: (row >= first.to(i64)) & (row < (first + count).to(i64)),
        )
        for tensor, is_wanted in results.items():
            when(is_wanted & ~is_taken, functools.partial(_clear_row, parameters, tensor, row))

    waves = threads // lanes
    start = where(has_gaps, 0, offset(batch)).to(i64) + (workgroup * waves + wave_id()).to(i64)
    stride = (parameters.fact("clearing_workgroups") * waves).to(i64)
    loop(parameters.fact(f"total_{side}", i64), clear, None, start=start, step=stride)


def _clear_row(parameters: Parameters, tensor: str, row: Value) -> None:
    axes, lanes = TENSORS[primal(tensor)].axes, current_target().wave_size
    heads = parameters.fact("nhead_q" if "h" in axes else "nhead_k")

    def write(head: Value, feature: Value | int = 0) -> None:
        parameters.write(tensor, const(0, f32), b=0, q=row, k=row, h=head, g=head, d=feature)

    def clear_head(head: Value, _: None) -> None:
        features = parameters.size(tensor, "d").to(i32)
        loop(features, lambda d, _: write(head, d), None, start=lane_id(), step=lanes)

    if "d" in axes:
        loop(heads, clear_head, None)
    else:
        loop(heads, lambda head, _: write(head), None, start=lane_id(), step=lanes)
