"""The sm90 target. It has no API of its own: use `rocke.get_target("sm90")`."""
