"""The flags and routes that the product has now."""

import typer.main

from foredraft.cli import app
from foredraft.server.app import create_app
from foredraft.server.settings import ServerConfig

COMMANDS = typer.main.get_command(app).commands


def flags(command):
    """Each flag that `--help` lists, with its default."""
    options = (each for each in COMMANDS[command].params if each.param_type_name == "option" and not each.hidden)
    return {flag: option.default for option in options for flag in option.opts}


def routes():
    served = create_app(None, ServerConfig(), "model").routes
    return {(method, route.path_format) for route in served for method in route.methods}
