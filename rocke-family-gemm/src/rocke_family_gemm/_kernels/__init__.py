"""The device code. Dispatch never imports it: only building a kernel does."""
