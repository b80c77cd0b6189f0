"""From the start of the process to its first byte of output, with the default model cached.

python -m benchmarks.start
"""

import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

import foredraft
from foredraft.bench.results import processor_name

COMMANDS = ("--version", "--help", "generate --help", "generate --max-tokens 1 Hi")
TURNS = 7


def first_byte_seconds(arguments: str) -> float:
    started, command = time.perf_counter(), [sys.executable, "-m", "foredraft", *arguments.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        sys.exit(f"foredraft {arguments} ended with status {process.returncode}")
    return seconds


if __name__ == "__main__":
    compileall.compile_dir(Path(foredraft.__file__).parent, quiet=1)  # as pip does, but for an editable install
    print(processor_name())
    turns = [[first_byte_seconds(arguments) for arguments in COMMANDS] for _ in range(1 + TURNS)]
    for arguments, seconds in zip(COMMANDS, zip(*turns[1:], strict=True), strict=True):
        print(f"{arguments}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
