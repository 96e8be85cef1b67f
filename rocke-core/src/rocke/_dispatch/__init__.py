"""The first stage: from a request to the spec that serves it."""
