"""What a problem is: its tensors, scalars and conditions, and how a call's arrays bind to it."""
