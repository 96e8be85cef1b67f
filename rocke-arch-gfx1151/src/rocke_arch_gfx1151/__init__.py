"""The gfx1151 target. It has no API of its own: use `rocke.get_target("gfx1151")`."""
