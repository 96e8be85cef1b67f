"""What works along a row: norms, softmax, reductions, cross-entropy, quantising and sampling."""

from rocke_family_norm._cross_entropy import CrossEntropyBackwardRequest, CrossEntropyRequest
from rocke_family_norm._functions.losses import cross_entropy, cross_entropy_backward
from rocke_family_norm._functions.norms import (
    fused_add_rms_norm,
    fused_norm,
    fused_norm_backward,
    layer_norm,
    rms_norm,
)
from rocke_family_norm._functions.quantising import (
    mx_quantize,
    mxfp8_e4m3_quantize,
    per_block_cast_to_fp8,
    per_token_group_quant_fp8,
    per_token_group_quant_int8,
    scaled_fp8_quant,
    scaled_int8_quant,
)
from rocke_family_norm._functions.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    max,
    mean,
    min,
    prod,
    sum,
)
from rocke_family_norm._functions.sampling import (
    apply_min_p,
    apply_top_k_top_p,
    sample,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
)
from rocke_family_norm._functions.softmax import log_softmax, softmax, softmax_backward
from rocke_family_norm._norm import NormRequest
from rocke_family_norm._norm_backward import NormBackwardRequest
from rocke_family_norm._quantise._blocks import QuantiseBlocksRequest
from rocke_family_norm._quantise._mx import QuantiseMxRequest
from rocke_family_norm._quantise._rows import QuantiseRequest
from rocke_family_norm._quantise._tensor import QuantiseTensorRequest
from rocke_family_norm._reduce import ReduceRequest
from rocke_family_norm._sampling._draw import SampleRequest
from rocke_family_norm._sampling._mask import MaskRequest
from rocke_family_norm._softmax import SoftmaxRequest
from rocke_family_norm._softmax_backward import SoftmaxBackwardRequest

__all__ = [
    "CrossEntropyBackwardRequest",
    "CrossEntropyRequest",
    "MaskRequest",
    "NormBackwardRequest",
    "NormRequest",
    "QuantiseBlocksRequest",
    "QuantiseMxRequest",
    "QuantiseRequest",
    "QuantiseTensorRequest",
    "ReduceRequest",
    "SampleRequest",
    "SoftmaxBackwardRequest",
    "SoftmaxRequest",
    "amax",
    "amin",
    "apply_min_p",
    "apply_top_k_top_p",
    "argmax",
    "argmin",
    "cross_entropy",
    "cross_entropy_backward",
    "fused_add_rms_norm",
    "fused_norm",
    "fused_norm_backward",
    "layer_norm",
    "log_softmax",
    "max",
    "mean",
    "min",
    "mx_quantize",
    "mxfp8_e4m3_quantize",
    "per_block_cast_to_fp8",
    "per_token_group_quant_fp8",
    "per_token_group_quant_int8",
    "prod",
    "rms_norm",
    "sample",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "softmax",
    "softmax_backward",
    "sum",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
]
