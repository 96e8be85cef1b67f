"""The gfx1250 target. It has no API of its own: use `rocke.get_target("gfx1250")`."""
