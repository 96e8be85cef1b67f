"""What AMD targets share. Arch plugins build their `Target` from the parts here."""

from rocke_backend_amdgpu._cdna import cdna_target, load_to_lds, transposing_read
from rocke_backend_amdgpu._float8 import float8_conversions
from rocke_backend_amdgpu._lanes import permlane_swaps
from rocke_backend_amdgpu._mfma import f8f6f4_mfmas, float8_mfmas, mfma
from rocke_backend_amdgpu._target import bf16_by_addition
from rocke_backend_amdgpu._wmma import async_load_to_lds, transposing_load, wmma, wmma_target

__all__ = [
    "async_load_to_lds", "bf16_by_addition", "cdna_target", "f8f6f4_mfmas", "float8_conversions",
    "float8_mfmas", "load_to_lds", "mfma", "permlane_swaps", "transposing_load", "transposing_read",
    "wmma", "wmma_target",
]  # fmt: skip
