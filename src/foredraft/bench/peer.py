"""OpenAI-compatible servers, ours and peers, timed by one client on its own clock."""

import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from foredraft.bench.results import Speed, Timing
from foredraft.core.errors import ForedraftError, OptionError
from foredraft.core.repetition import loop_start
from foredraft.core.request import SamplingParams
from foredraft.prompts import Prompt

_TIMEOUT_SECONDS = 600
_WARM_UP_TOKENS = 8
_CUTS = ("top_p", "top_k", "min_p")
_SENT_IF_SET = (
    *(*_CUTS, "seed", "min_tokens", "ignore_eos", "speculate"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)

Question = tuple[Prompt, SamplingParams]


class PeerError(ForedraftError):
    """A server could not be timed."""


class Endpoint:
    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        """Without a `model`, it asks for the server's first."""
        with self._blaming(url):
            if (parts := urlsplit(url)).scheme not in ("http", "https") or not parts.netloc:
                raise OptionError(f"--peer must be a URL such as http://127.0.0.1:8080/v1, not {url!r}")
        self.url = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")
        self.own_defaults: Collection[str] = ()  # the fields that it would take from the model, were they left out
        self.template_variables: Mapping[str, Any] = {}  # for every conversation
        self._key = api_key
        self._opener = urllib.request.build_opener(
            *[urllib.request.ProxyHandler({})] * (parts.hostname in ("127.0.0.1", "localhost"))
        )
        with self._blaming(self.url), self._open("/models") as response:
            self.model: str = model or json.load(response)["data"][0]["id"]

    def time(self, prompt: Prompt, params: SamplingParams, *, raw: bool) -> Timing:
        body: dict[str, Any] = {"prompt": prompt.raw_text} if raw else self._chat_fields(prompt)
        body |= _sampling_fields(params, self.own_defaults)
        body |= {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        text, arrivals, usage, started = "", [], None, time.perf_counter()
        with self._blaming(self.url), self._open("/completions" if raw else "/chat/completions", body) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    if "error" in (chunk := json.loads(data)):
                        raise PeerError(f"{self.url} failed in the middle of a reply: {chunk['error']}")
                    usage = chunk.get("usage") or usage
                    for choice in chunk.get("choices") or ():
                        piece = _text_of(choice)
                        text += piece
                        arrivals += [time.perf_counter()] * bool(piece or choice.get("finish_reason"))
            if not usage or not arrivals:
                raise PeerError(f"{self.url} streamed no usage or no reply, so its tokens cannot be counted")
            return Timing(text, int(usage["completion_tokens"]), arrivals[0] - started, arrivals[-1] - arrivals[0])

    def _chat_fields(self, prompt: Prompt) -> dict[str, Any]:
        variables = {**self.template_variables, **prompt.template_variables}
        fields = {"messages": prompt.messages, "tools": prompt.tools, "chat_template_kwargs": variables}
        return {name: value for name, value in fields.items() if value}

    def _open(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        return self._opener.open(request, timeout=_TIMEOUT_SECONDS)

    @staticmethod
    @contextmanager
    def _blaming(url: str) -> Iterator[None]:
        try:
            yield
        except urllib.error.HTTPError as error:
            raise PeerError(f"{url} answered {error.code}: {error.read(300).decode(errors='replace')}") from error
        except (OSError, HTTPException) as error:
            raise PeerError(f"{url} cannot be reached ({error}); check --peer") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise PeerError(
                f"{url} does not answer as an OpenAI-compatible server ({error!r}); check --peer"
            ) from error


def _sampling_fields(params: SamplingParams, own_defaults: Collection[str]) -> dict[str, Any]:
    """No more than needed, since servers differ in the extra fields that they take. llama.cpp has cuts of its own."""
    needed = {*own_defaults, *(_CUTS if params.temperature else ())}
    needed |= {name for name in _SENT_IF_SET if getattr(params, name) != getattr(SamplingParams, name)}
    fields = {name: getattr(params, name) for name in _SENT_IF_SET if name in needed}
    if fields.get("top_k") == 0:
        fields["top_k"] = -1  # SGLang has no other spelling of "all"
    if "repetition_penalty" in fields:
        fields["repeat_penalty"] = params.repetition_penalty  # llama.cpp's name
    listed = {"stop": params.stop_strings, "stop_token_ids": params.stop_token_ids, "logit_bias": params.logit_bias}
    return (
        fields
        | {"max_tokens": params.max_tokens, "temperature": params.temperature}
        | {k: v for k, v in listed.items() if v}
    )


def _text_of(choice: Mapping[str, Any]) -> str:
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
    functions = [call.get("function") or {} for call in delta.get("tool_calls") or ()]
    calls = "".join((function.get("name") or "") + (function.get("arguments") or "") for function in functions)
    return str(reasoning + (delta.get("content") or choice.get("text") or "") + calls)


@dataclass(frozen=True, kw_only=True)
class PeerResult:
    prompts: str
    num_prompts: int
    concurrency: int
    foredraft: Speed
    peer: Speed
    peer_url: str  # of the fastest, if there are several
    speedup: float | None
    looping_share: float
    speedup_without_loops: float | None
    equal_text_share: float


class _Wave(NamedTuple):
    timings: list[Timing]
    seconds: float


class PeerRace:
    """The servers take turns, a wave of requests each, and rotate who goes first. They never run at the same time."""

    def __init__(self, ours: Endpoint, peers: Sequence[Endpoint], *, raw: bool) -> None:
        self._endpoints = [ours, *peers]
        self._raw = raw

    def warm_up(self, params: SamplingParams) -> None:
        """With a prompt of its own, which leaves nothing of use in a prefix cache."""
        params = replace(params, max_tokens=_WARM_UP_TOKENS, min_tokens=0)
        for endpoint in self._endpoints:
            endpoint.time(Prompt.of_text(0, "Count to ten."), params, raw=self._raw)

    def run(
        self, name: str, prompts: Sequence[Question], concurrency: int, advance: Callable[[float], None]
    ) -> PeerResult:
        num_waves, count = -(-len(prompts) // concurrency), len(self._endpoints)
        waves: list[list[_Wave]] = [[] for _ in self._endpoints]
        with ThreadPoolExecutor(concurrency) as pool:
            for number in range(num_waves):
                wave = [prompts[(number * concurrency + i) % len(prompts)] for i in range(concurrency)]
                for side in ((number + turn) % count for turn in range(count)):
                    ask = partial(self._endpoints[side].time, raw=self._raw)
                    started = time.perf_counter()
                    timings = list(pool.map(ask, *zip(*wave, strict=True)))
                    waves[side].append(_Wave(timings, time.perf_counter() - started))
                    advance(1 / (count * num_waves))
        fastest = max(range(1, count), key=lambda side: _speed(waves[side]).tokens_per_second)
        pairs = list(zip(*([t for wave in waves[side] for t in wave.timings] for side in (0, fastest)), strict=True))
        loopless = [n for n in range(num_waves) if not any(_loops(t.text) for own in waves for t in own[n].timings)]
        return PeerResult(
            prompts=name,
            num_prompts=len(prompts),
            concurrency=concurrency,
            foredraft=_speed(waves[0]),
            peer=_speed(waves[fastest]),
            peer_url=self._endpoints[fastest].url,
            speedup=_speedup(waves),
            looping_share=sum(_loops(ours.text) or _loops(peer.text) for ours, peer in pairs) / len(pairs),
            speedup_without_loops=_speedup([[own[n] for n in loopless] for own in waves]) if loopless else None,
            # Servers differ in how much they keep of the blank lines around a thought.
            equal_text_share=sum(ours.text.strip() == peer.text.strip() for ours, peer in pairs) / len(pairs),
        )


def _speed(waves: Sequence[_Wave]) -> Speed:
    return Speed.of_timings([timing for wave in waves for timing in wave.timings], sum(wave.seconds for wave in waves))


def _speedup(waves: Sequence[Sequence[_Wave]]) -> float | None:
    ours, *peers = (_speed(own).tokens_per_second for own in waves)
    return ours / max(peers) if max(peers) else None


def _loops(text: str) -> bool:
    """Words and signs stand in for the tokens, which a peer need not tell."""
    return loop_start([hash(word) for word in re.findall(r"\w+|\S", text)]) is not None
