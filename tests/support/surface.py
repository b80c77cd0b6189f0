"""The flags and routes that the product has now."""

from importlib.resources import files

import typer.main

from foredraft.cli import app
from foredraft.server.api.app import create_app
from foredraft.server.settings import ServerConfig

COMMANDS = typer.main.get_command(app).commands
COMMANDS = COMMANDS | {f"cache {name}": command for name, command in COMMANDS["cache"].commands.items()}


def flags(command):
    """Each flag that `--help` lists, with its default."""
    options = (each for each in COMMANDS[command].params if each.param_type_name == "option" and not each.hidden)
    return {flag: option.default for option in options for flag in (*option.opts, *option.secondary_opts)}


def routes():
    """The files that the chat page loads are its own affair."""
    page = files("foredraft.server") / "page"
    page_files = {f"/{file.relative_to(page)}" for file in page.rglob("*")}
    served = [route for route in create_app(None, ServerConfig(), "model").routes if route.path not in page_files]
    return {(method, route.path_format) for route in served for method in route.methods}
