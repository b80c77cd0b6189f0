"""Compiles each kernel as the backend launches it for published shapes, and prints what it made. It needs no GPU."""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction, mangle_type

from foredraft.batch import Batch, Span, chain_parents
from foredraft.ops import quantised
from foredraft.ops.cuda import attention, delta, linear, plans, race
from foredraft.ops.device import HOST
from foredraft.ops.protocol import DeltaShape, DeltaWeights, HeadNorms, Norm, Routing, Scan


def compile_instead(kernel, *arguments, grid, warmup, **named):
    options = {key: named.pop(key) for key in ("num_warps", "num_stages") if key in named}
    values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if signature[name].startswith("*")}
    for architecture in map(int, sys.argv[1:]):
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        made = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        sizes = {"bytes": len(made.asm["cubin"]), "shared": made.metadata.shared}
        print(json.dumps({"kernel": kernel.__name__, "architecture": architecture, **sizes}))


def products():
    matrix, rows = torch.ones(128, 512), torch.ones(16, 512)
    norm, bias = Norm(torch.ones(512), 1e-6), torch.ones(128)
    fp8 = quantised.from_blocks(matrix.to(quantised.FP8), torch.ones(1, 4), (128, 128))
    linear.CudaLinear(HOST, [matrix] * 2, torch.int8, [bias] * 2, norm, True)(rows)
    linear.CudaLinear(HOST, [matrix], quantised.INT4, None, None, False).add_to(torch.ones(16, 128), rows)
    linear.CudaLinear(HOST, [fp8], quantised.FP8, None, None, False).add_to(torch.ones(64, 128), torch.ones(64, 512))
    experts = linear.CudaExperts(HOST, lambda _: [torch.ones(128, 128)] * 3, Routing(128, 8, True), torch.bfloat16)
    experts.add_to(*torch.ones(3, 16, 128))


def attend(heads, kv_heads, size, rows, norms):
    keys, values = torch.ones(1, kv_heads, size, 32).bfloat16(), torch.ones(1, kv_heads, 32, size).bfloat16()
    layer, batch = attention.CudaCacheLayer(keys, values), Batch.of([Span(0, range(rows), chain_parents(rows), 0, [0])])
    qkv = torch.ones(rows, (heads + 2 * kv_heads) * size)
    layer.store(qkv, torch.ones(rows, 64), norms, plans.plan_slots(batch.slots, HOST))
    layer.attend(qkv, plans.plan_views(batch.visibility(), HOST))


def delta_rule():
    shape = DeltaShape(key_heads=16, value_heads=48, key_size=128, value_size=128, kernel_size=4)
    vectors = {
        "convolution": torch.ones(4, shape.channels),
        "decay_rates": torch.ones(48),
        "decay_bias": torch.ones(48),
    }
    rule = delta.CudaDeltaRule(DeltaWeights(shape=shape, norm=Norm(torch.ones(128), 1e-6), **vectors))
    rows, plan = torch.ones(2, shape.channels + shape.output_size + 96), plans.plan_scan(Scan.of_chains([0], [2]), HOST)
    rule(rows, torch.ones(1, *shape.state), torch.ones(1, *shape.history), plan)


if __name__ == "__main__":
    JITFunction.run = compile_instead
    products()
    attend(32, 8, 128, 1, HeadNorms(torch.ones(128), torch.ones(128), 1e-6))
    attend(24, 4, 256, 16, None)
    delta_rule()
    race.race(torch.ones(2, 151936), np.ones(2, np.uint64))
