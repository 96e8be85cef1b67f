"""`python -m rocke`."""

from rocke._cli.main import main

main(prog_name="rocke")
