"""What users write programs against. Add to these lists, but never remove or change an entry."""

import dataclasses
import inspect
import json

import pytest

import foredraft as package
from tests.support import surface, tiny

REQUIRED = inspect.Parameter.empty
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

TEMPLATING = {"reasoning": "auto", "chat_template_kwargs": None}
TARGET = {
    "model": MODEL,
    "lora": None,
    "mmproj": "auto",
    "weights": "auto",
    "backend": "auto",
    "threads": None,
    "tensor_parallel_size": 1,
    "max_model_len": None,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": None,
    "max_images": 16,
    "max_image_pixels": 67_108_864,
    "image_max_tokens": 1536,
    **TEMPLATING,
}
DRAFTING = {"draft_tokens": "auto", "draft_weights": "auto", "draft_rope": "auto", "verify": "coupled"}
CACHING = {"prefix_cache_bytes": None, "keep_learned": False}
REPLY = {
    "max_tokens": 512,
    "min_tokens": 0,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "seed": None,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": None,
}
COMPLETION = {
    "id": int,
    "text": str,
    "token_ids": list,
    "finish_reason": str,
    "prompt_tokens": int,
    "steps": int,
    "accept_length": float,
    "first_token_seconds": float,
    "decode_seconds": float,
    "cached_tokens": int,
}

SIGNATURES = {  # the parameters that may be given by position, and then the others
    "LLM": ({"model": MODEL}, TARGET | DRAFTING | CACHING | {"drafter": "auto", "max_num_seqs": 32}),
    "LLM.generate": ({"self": REQUIRED, "prompts": REQUIRED, "params": None}, {}),
    "LLM.chat": ({"self": REQUIRED, "messages": REQUIRED, "params": None}, TEMPLATING),
    "LLM.stream": ({"self": REQUIRED, "messages": REQUIRED, "params": None}, TEMPLATING),
    "LLM.as_completed": (
        {"self": REQUIRED, "queries": REQUIRED, "params": None},
        TEMPLATING | {"return_errors": False},
    ),
    "LLM.close": ({"self": REQUIRED}, {}),
    "SamplingParams": (
        {},
        REPLY | {"temperature": 1, "stop": (), "stop_token_ids": (), "ignore_eos": False, "speculate": True},
    ),
    "Completion": ({}, dict.fromkeys(COMPLETION, REQUIRED) | {"cached_tokens": 0}),
    "Delta": ({}, {"text": REQUIRED, "token_ids": REQUIRED, "completion": None}),
}

TARGET_FLAGS = TARGET | {"max_num_seqs": None}
ENGINE_FLAGS = TARGET_FLAGS | DRAFTING | {"drafter": None}
BY_THE_MODEL = dict.fromkeys(["temperature", "top_k", "top_p", "min_p", "repetition_penalty"])
REPLY_FLAGS = REPLY | BY_THE_MODEL | {"stop": None}
PROMPT_FLAGS = {"prompts": None, "limit": None, "raw": False, "json": False}
PEER_FLAGS = {"peer": None, "peer_model": None, "peer_api_key": None}
SERVER_FLAGS = {
    "host": "127.0.0.1",
    "port": 8000,
    "api_key": None,
    "served_model_name": None,
    "allowed_media_domains": None,
    "replicas": 1,
    "ray_address": None,
    "drain_seconds": 30,
    "log_level": "info",
    "max_body_bytes": 33_554_432,
    "max_json_depth": 64,
    "max_json_objects": 20_000,
    "max_waiting_requests": 1024,
    "max_prompts": 256,
    "max_n": 64,
    "max_stops": 64,
    "max_stop_length": 1024,
    "max_logprobs": 20,
    "allowed_origins": None,
    "client_timeout_seconds": 60,
    "max_connections": 4096,
    "max_total_body_bytes": None,
    "max_json_values": 100_000,
    "max_token_ids": 2_097_152,
}
TRAINING_FLAGS = {
    "out": None,
    "run_folder": None,
    "prompts": None,
    "raw": False,
    "minutes": 60,
    "method": None,
    "init": None,
    "format": "z-lab",
    "draft_weights": "bf16",
    "max_disk_bytes": None,
    "verbose": False,
}
FLAGS = {
    "generate": ENGINE_FLAGS | CACHING | REPLY_FLAGS | PROMPT_FLAGS | {"image": None},
    "chat": ENGINE_FLAGS | CACHING | REPLY_FLAGS | {"image": None},
    "serve": ENGINE_FLAGS | CACHING | SERVER_FLAGS | BY_THE_MODEL,
    "bench": ENGINE_FLAGS | REPLY_FLAGS | PROMPT_FLAGS | PEER_FLAGS | {"concurrency": "1", "plot": None},
    "train": TARGET_FLAGS | TRAINING_FLAGS,
    "doctor": ENGINE_FLAGS | {"json": False},
}

ROUTES = {
    "POST": [
        "/v1/chat/completions",
        "/v1/completions",
        "/tokenize",
        "/detokenize",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/api/chat",
        "/api/generate",
        "/api/show",
    ],
    "GET": [
        "/v1/models",
        "/v1/models/{name}",
        "/health",
        "/metrics",
        "/openapi.json",
        "/",
        "/api/tags",
        "/api/version",
    ],
}


def part_of(actual, pinned):
    return {name: value for name, value in actual.items() if name in pinned}


def test_names():
    assert {"LLM", "SamplingParams", "Completion", "Delta", "ForedraftError", "Query", "Failure"} <= set(
        package.__all__
    )
    assert all(hasattr(package, name) for name in package.__all__)
    assert issubclass(package.ForedraftError, Exception)
    assert hasattr(package.LLM, "__enter__")
    assert hasattr(package.Delta, "finish_reason")
    for name in ("SamplingParams", "Completion", "Delta"):
        assert SIGNATURES[name][1].keys() <= {field.name for field in dataclasses.fields(getattr(package, name))}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    owner, _, method = name.partition(".")
    called = getattr(getattr(package, owner), method) if method else getattr(package, owner)
    parameters, (positional, named) = inspect.signature(called).parameters.values(), SIGNATURES[name]
    defaults, pinned = {each.name: each.default for each in parameters}, positional | named
    assert part_of(defaults, pinned) == pinned
    by_position = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert by_position[: len(positional)] == list(positional)
    added = [each for each in parameters if each.name not in pinned and each.kind is not each.VAR_KEYWORD]
    assert REQUIRED not in [each.default for each in added]


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    pinned = {f"--{name.replace('_', '-')}": default for name, default in FLAGS[command].items()}
    assert part_of(surface.flags(command), pinned) == pinned


@pytest.mark.parametrize("command", ["generate", "serve"])
def test_the_optional_argument(command):
    for arguments in ([], ["word"]):
        values = surface.COMMANDS[command].make_context(command, list(arguments)).params.values()
        assert ("word" in values) == bool(arguments)


def test_routes():
    assert {(method, path) for method, paths in ROUTES.items() for path in paths} <= surface.routes()


def test_the_keys_of_generate_json(foredraft, pair):
    line = json.loads(foredraft("generate", "Hi", *pair, "--max-tokens", 4, "--json").out)
    assert {key: type(value) for key, value in part_of(line, COMPLETION).items()} == COMPLETION


def test_exit_statuses(foredraft, pair, tiny_llama, tiny_drafter, tmp_path, monkeypatch):
    def interrupt(engine):
        raise KeyboardInterrupt

    misfit = tiny.edited_copy(tiny_drafter, tmp_path, {"num_target_layers": 99})
    assert foredraft("--version").status == foredraft("--help").status == 0
    assert foredraft("generate", "Hi", *pair, "--max-tokens", 1).status == 0
    assert foredraft("doctor", "--model", tiny_llama, "--drafter", misfit).status == 1
    assert foredraft("generate", "Hi", "--no-such-flag").status == 2
    assert foredraft("doctor", "--model", tmp_path / "missing").status == 2
    monkeypatch.setattr("foredraft.engine.core.Engine.step", interrupt)
    assert foredraft("generate", "Hi", *pair).status == 130
