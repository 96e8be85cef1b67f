"""What works along a row: norms, softmax, reductions, cross-entropy, quantising and sampling."""
