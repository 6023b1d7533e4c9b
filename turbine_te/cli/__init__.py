"""The `turbine-te` command. Only `export` imports torch and the compiler."""

from turbine_te.cli.entry import main

__all__ = ["main"]
