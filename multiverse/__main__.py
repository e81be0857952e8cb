"""`python -m multiverse` is the `multiverse` command."""

from multiverse.cli.main import app

app(prog_name="multiverse")
