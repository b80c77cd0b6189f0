"""The side of openvino_peer.py that runs in the peer's environment. It answers each line of JSON with one."""

import json
import sys
import time
from functools import cache

import numpy as np
import openvino
import openvino_genai

folder, threads = sys.argv[1:]


@cache
def pipeline(properties: str) -> openvino_genai.LLMPipeline:
    return openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=int(threads), **json.loads(properties))


print(json.dumps(openvino_genai.__version__), flush=True)
for line in sys.stdin:
    request = json.loads(line)
    generate = pipeline(json.dumps(request["properties"])).generate
    prompt = openvino.Tensor(np.array([request["prompt"]]))
    started = time.perf_counter()
    result = generate(prompt, do_sample=False, **request["options"])
    seconds = time.perf_counter() - started
    first_token_seconds = result.perf_metrics.get_ttft().mean / 1000
    print(json.dumps([result.tokens[0], first_token_seconds, seconds - first_token_seconds]), flush=True)
