"""What AMD targets share. Arch plugins build their `Target` from the parts here."""

from rocke_backend_amdgpu._cdna import (
    bf16_by_addition,
    cdna_target,
    load_to_lds,
    mfma,
    transposing_read,
)

__all__ = ["bf16_by_addition", "cdna_target", "load_to_lds", "mfma", "transposing_read"]
