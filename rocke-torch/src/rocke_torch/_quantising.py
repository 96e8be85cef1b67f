"""The quantisers. None has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import rocke_family_norm as norm
from rocke_torch._arguments import namesake
from rocke_torch._derived import derived, op_of, with_destination


def _echoing(function: Callable[..., Any], *echoed: str) -> Callable[..., Any]:
    """For one that returns those arguments if it is given a scale. No op may return an argument."""

    def fresh(**named: Any) -> Any:
        results = function(**named)
        return tuple(x for x in results if x is not None) if named["scale"] is None else results[:1]

    op = op_of(function, results="Tensor[]", call=fresh)

    def body(**named: Any) -> Any:
        results = op(**named)
        return (*results, *[named[name] for name in echoed[len(results) - 1 :]])

    return namesake(function, body)


scaled_fp8_quant = _echoing(norm.scaled_fp8_quant, "scale")
scaled_int8_quant = _echoing(norm.scaled_int8_quant, "scale", "azp")
per_token_group_quant_fp8 = with_destination(norm.per_token_group_quant_fp8, "out_q")
per_token_group_quant_int8 = derived(norm.per_token_group_quant_int8)
per_block_cast_to_fp8 = derived(norm.per_block_cast_to_fp8)
mx_quantize = derived(norm.mx_quantize)
mxfp8_e4m3_quantize = derived(norm.mxfp8_e4m3_quantize)
