"""The calling conventions of PyTorch, FlashAttention 2 and vLLM, with one more keyword, `arch`.

In all of them a row that sees no key gives 0, and a log-sum-exp of minus infinity. Dropout's
`seed` is an integer, or an int64 array of one that the kernel reads. By default `random` draws it.
"""
