"""Sampling, and the masks of its filters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rocke
import rocke_family_norm
from rocke_torch._arguments import namesake, require_tensors
from rocke_torch._derived import op_of
from rocke_torch._seed import seed_for


def _derived(function: Callable[..., Any]) -> Callable[..., Any]:
    """A schema has no unions, so the op takes a number in place of a tensor as `NAME_number`.

    The op is pure. Where the namesake has no seed, it first draws one from torch's generator.
    """
    signature, parameters, numbers = inspect.signature(function), [], []
    for name, each in signature.parameters.items():
        kinds = each.annotation.split(" | ")
        if kinds[0] == "ArrayLike" and kinds[-1] != "ArrayLike" and kinds[1] != "None":
            numbers.append(name)
            parameters += [(name, "ArrayLike | None"), (f"{name}_number", f"{kinds[1]} | None")]
        elif name != "generator":
            parameters.append((name, each.annotation))

    @functools.wraps(function)
    def joined(**named: Any) -> Any:
        for name in numbers:
            number = named.pop(f"{name}_number", None)
            named[name] = named.get(name) if number is None else number
        if named.get("seed", 0) is None:
            raise rocke.ArgumentError("the op needs a seed; its namesake in rocke_torch draws one")
        return function(**named)

    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    listed = [keyword(name, annotation=kind) for name, kind in parameters]
    vars(joined)["__signature__"] = signature.replace(parameters=listed)
    op, first = op_of(joined), parameters[0][0]

    def call(**named: Any) -> Any:
        require_tensors(**{first: named[first]})
        generator, like = named.pop("generator", None), named[first]
        if "seed" in named and named["seed"] is None and generator is not None:
            named["seed"] = torch.randint(2**62, (1,), generator=generator, device=like.device)
        elif "seed" in named:
            named["seed"] = seed_for(True, named["seed"], like)
        for name in numbers:
            if not isinstance(named[name], Tensor):
                named[f"{name}_number"] = named.pop(name)
        return op(**named)

    return namesake(function, call)


apply_min_p = _derived(rocke_family_norm.apply_min_p)
apply_top_k_top_p = _derived(rocke_family_norm.apply_top_k_top_p)
sample = _derived(rocke_family_norm.sample)
top_k_top_p_sampling_from_logits = _derived(rocke_family_norm.top_k_top_p_sampling_from_logits)
top_k_top_p_sampling_from_probs = _derived(rocke_family_norm.top_k_top_p_sampling_from_probs)
