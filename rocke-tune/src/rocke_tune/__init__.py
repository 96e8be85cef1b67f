"""`rocke tune` and `rocke bench`, and running on Slurm. It is used through the `rocke` command."""
