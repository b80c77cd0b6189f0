import json
import os
import re
import subprocess
import sys
from pathlib import Path

from foredraft.ops import cuda

SHARED_BYTES = 99 * 1024  # that a block may have on sm_86 and sm_89, which have the least


def test_every_kernel_compiles_for_sm_80_and_sm_90():
    script, environment = Path(__file__).with_name("compile_kernels.py"), os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, script, "80", "90"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    made = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+),", sources))
    assert {(each["kernel"], each["architecture"]) for each in made} == {(k, a) for k in launched for a in (80, 90)}
    assert all(each["bytes"] > 0 and each["shared"] <= SHARED_BYTES for each in made)
