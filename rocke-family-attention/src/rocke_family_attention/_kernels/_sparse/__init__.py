"""Block-sparse attention: its tables, and the lists of tiles that are made from them."""
