"""Registers the families."""

from rocke.family import hooks
from rocke_family_elementwise._apply_rotary import apply_rotary
from rocke_family_elementwise._cache_write import cache_write
from rocke_family_elementwise._gated._backward import gated_backward
from rocke_family_elementwise._gated._forward import gated
from rocke_family_elementwise._merge_states import merge_states
from rocke_family_elementwise._moving._embedding import embedding
from rocke_family_elementwise._moving._permute import permute
from rocke_family_elementwise._pointwise._family import pointwise
from rocke_family_elementwise._qk_norm_rope import qk_norm_rope
from rocke_family_elementwise._rotary import rotary

rocke_families, rocke_candidates = hooks(
    apply_rotary,
    cache_write,
    gated,
    gated_backward,
    merge_states,
    pointwise,
    embedding,
    permute,
    qk_norm_rope,
    rotary,
)
