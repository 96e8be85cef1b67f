"""What a kernel is compiled for: a spec's fields, and which of them are legal on a target."""
