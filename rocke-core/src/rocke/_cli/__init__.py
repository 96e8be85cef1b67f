"""The `rocke` command."""
