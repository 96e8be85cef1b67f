"""Activations, rotary embedding, cache writes, gathers and permutations."""

from rocke_family_elementwise._functions.rotary import (
    apply_rotary_pos_emb,
    apply_rotary_pos_emb_backward,
    fused_qk_norm_rope,
    merge_attn_states,
    reshape_and_cache_flash,
    rotary_embedding,
)

__all__ = [
    "apply_rotary_pos_emb",
    "apply_rotary_pos_emb_backward",
    "fused_qk_norm_rope",
    "merge_attn_states",
    "reshape_and_cache_flash",
    "rotary_embedding",
]
