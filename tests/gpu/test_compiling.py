import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from triton.runtime.errors import OutOfResources

from foredraft import ForedraftError
from foredraft.ops import cuda
from foredraft.ops.cuda.launch import launch
from foredraft.ops.cuda.product import FORMATS


@pytest.mark.slow
def test_every_kernel_compiles_and_fits_the_shared_memory_of_every_card(thorough):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *["--thorough"] * thorough]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    made = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+),", sources))
    for card in (80, 86, 89, 90):
        assert {each["kernel"] for each in made if each["architecture"] == card} == launched
    built = {(each["kernel"], each["architecture"]) for each in made if each.get("bytes")}
    assert built >= {(kernel, card) for kernel in launched for card in (80, 90)}
    for each in made:
        assert each["shared"] <= each["most_shared"], each
    attentions = [each for each in made if (each["kernel"], each["architecture"]) == ("_attend", 86)]
    for size in (256, 512):
        precisions = {each["types"]["keys"] for each in attentions if each["constants"]["HEAD_SIZE"] == size}
        assert precisions == {"*fp32", "*bf16", "*fp16"}
    products = [each for each in made if (each["kernel"], each["architecture"]) == ("_multiply", 86)]
    layouts = {"planes" if format.in_blocks else format.label for format in FORMATS}
    assert {each["constants"]["FORMAT"] for each in products} == layouts


def test_a_kernel_that_does_not_fit_names_the_way_out():
    def too_large(*_):
        raise OutOfResources(139776, 101376, "shared memory")

    with pytest.raises(ForedraftError, match=r"139,776 .* shared memory.* 101,376; use --backend torch"):
        launch({(1,): too_large}, (1,), torch.ones(1))
