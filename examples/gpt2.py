"""GPT-2 with rocKE's attention, against the same model with PyTorch's.

It needs torch and transformers, and downloads the model. With no GPU, the attention is emulated.
"""

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from rocke_family_attention import flash_attn_func

MODEL, PROMPT, TOKENS = "openai-community/gpt2", "A GPU kernel is a small program that", 16


def attention(module, query, key, value, attention_mask, scaling=None, **_):
    """transformers gives [batch, heads, positions, features]. One prompt has no padding to mask."""
    q, k, v = (tensor.transpose(1, 2).half().numpy() for tensor in (query, key, value))
    out = flash_attn_func(q, k, v, softmax_scale=scaling, causal=True)
    return torch.from_numpy(out).to(query.dtype), None


def generate(implementation):
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation=implementation)
    return model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0].tolist()


AttentionInterface.register("rocke", attention)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
prompt = tokenizer(PROMPT, return_tensors="pt")
ours, theirs = generate("rocke"), generate("sdpa")
print(tokenizer.decode(ours))
assert ours == theirs, tokenizer.decode(theirs)
print(f"All {TOKENS} tokens are the same as with PyTorch's attention.")
