"""The parts that rocKE's commands are made of, for a plugin's `Command`."""

from rocke._cli._families import for_each_family, require_families
from rocke._cli._output import json_option, table, to_json, write_file

__all__ = ["for_each_family", "json_option", "require_families", "table", "to_json", "write_file"]
