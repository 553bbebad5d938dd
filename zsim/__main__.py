"""`python -m zsim`."""

from zsim.cli.app import main

main()
