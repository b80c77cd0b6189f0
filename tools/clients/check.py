"""Runs each client against one server, in a process and a home folder of its own, with nothing of this environment."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from foredraft.server.embedded import embedded_server

MODEL = "HuggingFaceTB/SmolLM3-3B"
# Short replies, and the same in every run.
SERVER_FLAGS = ["--reasoning", "off", "--temperature", "0", "--max-model-len", "16384"]
FRAMEWORKS = Path(__file__).with_name("frameworks.py")
CLIENTS = [
    *("openai-chat", "openai-responses", "anthropic", "ollama", "openai-agents", "pydantic-ai"),
    *("langchain-openai", "langchain-anthropic", "langchain-ollama", "litellm", "codex"),
]
SECONDS = 3600  # Codex's prompt has about 10,000 tokens
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it would look for a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}
CODEX_CONFIG = """
model = {model}
model_provider = "foredraft"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.foredraft]
name = "Foredraft"
base_url = {url}
env_key = "FOREDRAFT_API_KEY"
"""


def run(command: list[object], home: str, key: str) -> str:
    environment = QUIET | {"PATH": os.environ["PATH"], "HOME": home, "FOREDRAFT_API_KEY": key}
    return subprocess.run(
        list(map(str, command)),
        cwd=home,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=SECONDS,
        check=True,
    ).stdout


def codex_turn(folder: Path, home: str, url: str, key: str, model: str) -> str:
    config = Path(home, ".codex", "config.toml")
    config.parent.mkdir()
    config.write_text(CODEX_CONFIG.format(model=json.dumps(model), url=json.dumps(f"{url}/v1")))
    program = folder / "node_modules/.bin/codex"
    options = ["--json", "--skip-git-repo-check", "--sandbox", "read-only"]
    lines = run([program, "exec", *options, "Say hello in three words. Use no tools."], home, key).splitlines()
    events = list(map(json.loads, lines))
    replies = [event["item"]["text"] for event in events if event.get("item", {}).get("type") == "agent_message"]
    if not replies or events[-1]["type"] != "turn.completed":
        raise subprocess.CalledProcessError(0, program, stderr="\n".join(lines))
    return f"{replies[-1]} ({events[-1]['usage']['input_tokens']} tokens of input)"


def works(client: str, folder: Path, url: str, key: str, model: str) -> bool:
    started = time.monotonic()
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix="home-", ignore_cleanup_errors=True) as home:
            if client == "codex":
                reply = codex_turn(folder, home, url, key, model)
            else:
                reply = run([folder / "venv/bin/python", FRAMEWORKS, client, url, model], home, key)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        print(f"FAILED {client}: {error}\n{(error.stdout or '')[-2000:]}\n{(error.stderr or '')[-2000:]}", flush=True)
        return False
    print(f"ok     {client:20} {time.monotonic() - started:5.0f} s  {' '.join(reply.split())[:200]}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="where the clients are installed")
    parser.add_argument("--model", default=MODEL, help="the model to serve, or its name at --url")
    parser.add_argument("--url", help="a server that is running, without /v1; its key is $FOREDRAFT_API_KEY")
    parser.add_argument("--only", nargs="+", choices=CLIENTS, default=CLIENTS)
    arguments, flags = parser.parse_known_args()
    if arguments.url and flags:
        parser.error(f"{flags[0]} is for a server that this starts; leave it or --url out")
    with ExitStack() as stack:
        if arguments.url:
            url, key = arguments.url.rstrip("/"), os.environ.get("FOREDRAFT_API_KEY", "none")
        else:
            named = [arguments.model, "--served-model-name", arguments.model]
            server = stack.enter_context(embedded_server([*named, *SERVER_FLAGS, *flags]))
            url, key = server.url, server.api_key
        results = [works(client, arguments.folder.resolve(), url, key, arguments.model) for client in arguments.only]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
