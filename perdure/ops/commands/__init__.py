"""The commands. Each is a plain function with Typer's annotations, which `cli.COMMANDS` names.

One that raises `PerdureError` or `Refused` ends with one line on stderr and a non-zero exit.
"""
