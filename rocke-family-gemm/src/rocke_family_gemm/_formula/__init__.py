"""Users' own epilogues: a Python function is traced, and kept as the text of a formula."""
