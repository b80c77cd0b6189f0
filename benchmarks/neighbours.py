"""How much longer a short request takes while another client loads the server. The bar is ten times.

.venv/bin/python -m benchmarks.neighbours [--loads choices photo] [--python OTHER/.venv/bin/python]
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil

from benchmarks.loads import COMPLETIONS, HEADERS, HOST, LOADS, VISION_LOADS, Neighbour
from foredraft.core.processor import processor_name
from foredraft.server.embedded import ANNOUNCEMENT

BAR = 10
SHORT = json.dumps({"prompt": "Hi", "max_tokens": 2, "temperature": 0, "ignore_eos": True})
USUAL_SAMPLES = 7
PATIENCE_SECONDS = 8  # for an answer, and for the server to come to rest after a load


@dataclass
class Server:
    port: int
    process: psutil.Process

    def short_seconds(self) -> float:
        """On a new connection. A request that is not answered counts with the time that it was given."""
        started = time.perf_counter()
        with closing(HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)) as connection:
            try:
                connection.request("POST", COMPLETIONS, SHORT, HEADERS)
                answer = json.load(connection.getresponse())
            except TimeoutError:
                return PATIENCE_SECONDS
        if answer.get("usage", {}).get("completion_tokens") != 2:
            raise SystemExit(f"the short request got {answer}")
        return time.perf_counter() - started

    def comes_to_rest(self) -> bool:
        def used_seconds() -> float:
            return sum(sum(each.cpu_times()[:2]) for each in (self.process, *self.process.children(recursive=True)))

        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            before = used_seconds()
            time.sleep(0.3)
            if used_seconds() - before < 0.025:
                return True
        return False


@dataclass
class Result:
    usual_seconds: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    unanswered: bool = False
    statuses: Counter[int] = field(default_factory=Counter)  # of the load's own requests

    def line(self, name: str) -> str:
        worst = f"{'>' * self.unanswered}{max(self.ratios):.1f}"
        return (
            f"{name:<18}{1000 * statistics.median(self.usual_seconds):>9.0f}{len(self.ratios):>9}"
            f"{statistics.median(self.ratios):>8.1f}{worst:>8}  {dict(self.statuses) or ''}"
        )


@contextmanager
def serving(python: str, model: str) -> Iterator[Server]:
    command = [python, "-P", "-m", "foredraft", "serve", "--model", model, "--host", HOST, "--port", "0"]
    command += ["--stop-with-stdin", "--drain-seconds", "0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        log = []
        for line in process.stderr:
            if line.startswith(ANNOUNCEMENT):
                break
            log.append(line)
        else:
            raise SystemExit("".join(log))
        reader = threading.Thread(target=log.extend, args=(process.stderr,))
        reader.start()
        try:
            server = Server(urlsplit(line.removeprefix(ANNOUNCEMENT).strip()).port, psutil.Process(process.pid))
            for _ in range(3):
                server.short_seconds()
            yield server
        finally:
            process.stdin.close()
            process.wait()
            reader.join()


def measure_round(server: Server, name: str, seconds: float, result: Result) -> None:
    """The usual time, and then the time under the load. Pauses are random, to meet every part of a pass."""

    def sample() -> float:
        time.sleep(random.uniform(0.03, 0.15))
        return server.short_seconds()

    usual = statistics.median(sample() for _ in range(USUAL_SAMPLES))
    result.usual_seconds.append(usual)
    with closing(Neighbour(server.port, result.statuses)) as neighbour:
        LOADS[name](neighbour)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            result.ratios.append((loaded := sample()) / usual)
            result.unanswered |= loaded >= PATIENCE_SECONDS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS), metavar="NAME", help=" ".join(LOADS))
    parser.add_argument("--python", default=sys.executable, help="the one whose Foredraft serves")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=2, help="of each load")
    parser.add_argument("--seconds", type=float, default=4, help="of each round")
    arguments = parser.parse_args()

    print(f"{processor_name()}, {psutil.cpu_count()} cores")
    print(f"{'load':<18}{'usual ms':>9}{'samples':>9}{'median':>8}{'worst':>8}  the load's own answers")
    server, served, worst = None, None, 0.0
    with ExitStack() as running:
        for name in arguments.loads:
            model, result = arguments.vision_model if name in VISION_LOADS else arguments.model, Result()
            while len(result.usual_seconds) < arguments.rounds and not result.unanswered:
                # Work that an earlier load left behind would lengthen the usual time, and so flatter the ratio.
                if model != served or not server.comes_to_rest():
                    running.close()
                    server, served = running.enter_context(serving(arguments.python, model)), model
                measure_round(server, name, arguments.seconds, result)
            print(result.line(name), flush=True)
            worst = max(worst, *result.ratios)
    print(f"the worst is {worst:.1f} times the usual time, which is {'within' if worst <= BAR else 'past'} {BAR}")
    return worst > BAR


if __name__ == "__main__":
    sys.exit(main())
