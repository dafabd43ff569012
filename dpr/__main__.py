"""`python -m dpr` is the `dpr` command."""

from dpr.cli import main

main()
