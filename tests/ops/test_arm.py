"""The Arm kernels, cross-compiled and run under qemu-user."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from foredraft.ops import _native

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
NUM_CASES = len(_native.Format) - 2 + 4  # a product in each format but x86's two for bf16, and attention in four
PROCESSORS = {
    "cortex-a53": ["neon"],
    "neoverse-n1": ["neon", "neon-dotprod"],
    "max": ["neon", "neon-dotprod", "neon-i8mm"],
}


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="install g++-aarch64-linux-gnu and qemu-user"
)
def test_each_processor_gets_the_kernels_that_it_can_run_and_they_are_right(tmp_path):
    cmake, source = Path(sys.executable).with_name("cmake"), Path(__file__).parent / "arm"
    target = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={COMPILER}"]
    subprocess.run([cmake, "-S", source, "-B", tmp_path, *target], check=True)
    subprocess.run([cmake, "--build", tmp_path], check=True)
    for processor, instruction_sets in PROCESSORS.items():
        command = [EMULATOR, "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", tmp_path / "compare"]
        lines = [line.split() for line in subprocess.check_output(command, text=True).splitlines()]
        assert [line[0] for line in lines] == [isa for isa in instruction_sets for _ in range(NUM_CASES)]
        assert [line for line in lines if not float(line[2]) < 2e-5 or line[3] != "1"] == []
