"""From the start of the process to its first byte of output: of the commands, or of one model, with its memory.

python -m benchmarks.start
python -m benchmarks.start --model M [--turns 7] [any flags of generate]

A model's files must be downloaded already. Its first start is the one that finds Foredraft's cache empty.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import foredraft
from foredraft.core.files import cache_folder

COMMANDS = ("--version", "--help", "generate --help", "generate --max-tokens 1 Hi")
REPLY = ("--min-tokens", "4", "--max-tokens", "4", "Hi")  # the process is still there after its first token
MAX_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
FILE_MULTIPLE = 1.15
SPARE_BYTES = 500e6


@dataclass(frozen=True)
class Start:
    seconds: float
    cpu_seconds: float
    resident_bytes: int
    peak_bytes: int  # over the process's whole life


def start(arguments: list[str], cache: Path) -> Start:
    command = [sys.executable, "-m", "foredraft", *arguments]
    environment = os.environ | {"FOREDRAFT_CACHE": str(cache)}
    started = time.perf_counter()
    with psutil.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        times, resident_bytes = process.cpu_times(), process.memory_info().rss
        process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"foredraft {' '.join(arguments)} ended with status {os.waitstatus_to_exitcode(status)}")
    return Start(seconds, times.user + times.system, resident_bytes, usage.ru_maxrss * MAX_RSS_UNIT)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})"


def time_commands(turns: int) -> None:
    rounds = [[start(arguments.split(), cache_folder()) for arguments in COMMANDS] for _ in range(1 + turns)]
    for arguments, starts in zip(COMMANDS, zip(*rounds[1:], strict=True), strict=True):
        print(f"{arguments}: {spread([each.seconds for each in starts])}")


def time_model(model: str, flags: list[str], turns: int) -> None:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as cache:  # on the disk that real starts use
        first, *later = (start(["generate", "--model", model, *flags, *REPLY], Path(cache)) for _ in range(1 + turns))
    for label, starts in (("First start", [first]), ("Later starts", later)):
        print(
            f"{label}: {spread([each.seconds for each in starts])}, "
            f"CPU {spread([each.cpu_seconds for each in starts])}, "
            f"resident {max(each.resident_bytes for each in starts) / 1e6:,.0f} MB, "
            f"peak {max(each.peak_bytes for each in starts) / 1e6:,.0f} MB"
        )
    # Only now, since a child's peak counts the memory that its parent had.
    from foredraft.checkpoints.checkpoint import Checkpoint
    from foredraft.checkpoints.weight_files import weight_files

    file_bytes = sum(path.stat().st_size for path in weight_files(Checkpoint(model)))
    allowed = FILE_MULTIPLE * file_bytes + SPARE_BYTES
    print(f"Files: {file_bytes / 1e6:,.0f} MB, which allows {allowed / 1e6:,.0f} MB and the KV cache's pages")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model")
    parser.add_argument("--turns", type=int, default=7)
    options, flags = parser.parse_known_args()
    if flags and not options.model:
        parser.error("flags of generate need --model")
    compileall.compile_dir(Path(foredraft.__file__).parent, quiet=1)  # as pip does, but for an editable install
    if options.model:
        time_model(options.model, flags, options.turns)
    else:
        time_commands(options.turns)
    from foredraft.core.processor import processor_name

    print(processor_name())
