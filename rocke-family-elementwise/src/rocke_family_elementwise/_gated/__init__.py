"""The families `gated_activation` and `gated_activation_backward`."""
