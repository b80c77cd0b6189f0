"""Compiles each kernel as the backend launches it, and prints what it made. It needs no GPU.

Machine code takes seconds, so it is made for some published shapes. Shared memory is allotted far earlier, so that is
measured for every precision's largest tiles. --thorough makes machine code of all of them, and for ROCm too.
"""

import itertools
import json
import sys

import numpy as np
import torch
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.runtime.jit import JITFunction, mangle_type

from foredraft.core.batch import Batch, Span, chain_parents
from foredraft.ops.cuda import (
    attention,
    convolution,
    delta,
    linear,
    plans,
    product,
    race,
    rowwise,
    tiles,
    views,
)
from foredraft.ops.device import HOST
from foredraft.ops.formats import Format
from foredraft.ops.protocol import (
    GELU,
    PLAIN_SCORING,
    SILU,
    ConvolutionWeights,
    DeltaShape,
    DeltaWeights,
    Expert,
    Gate,
    HeadNorms,
    Norm,
    Routing,
    Scan,
    Scoring,
)
from foredraft.ops.weight import Weight

SMALL_CARDS, LARGE_CARDS, ROCM = (86, 89), (80, 90), "gfx942"
THOROUGH = "--thorough" in sys.argv
OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion")
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, ROCM: 64}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def launches_of(action, card):
    """The distinct ones, each as its kernel's source and its options."""
    found = {}
    tiles.shared_bytes_of = lambda _: SHARED_KIB[card] << 10

    def note(kernel, *arguments, grid, warmup, **named):
        options = {key: named.pop(key) for key in OPTIONS if key in named}
        values = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
        types = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if types[name].startswith("*")}
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        found[source.hash(), repr(options)] = source, options

    JITFunction.run = note
    action()
    return list(found.values())


def shared_bytes(source, options, architecture):
    """The first stages of `triton.compile`."""
    backend = triton.compiler.make_backend(target := GPUTarget("cuda", architecture, 32))
    options = backend.parse_options(options)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, generators, backend.get_module_map(), context)
    module = backend.make_ttgir(backend.make_ttir(module, {}, options, architecture), {}, options, architecture)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    ptx_version = get_ptx_version_from_options(options, architecture)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, architecture, ptx_version)
    manager.run(module, "allot")
    return module.get_int_attr("ttg.shared")


def report(source, options, architecture, *, whole):
    line = {"kernel": source.name, "architecture": architecture, "types": source.signature}
    line["most_shared"] = SHARED_KIB[architecture] << 10
    line["constants"] = {source.fn.arg_names[index]: value for (index,), value in source.constants.items()}
    if whole:
        target = GPUTarget("hip", ROCM, 64) if architecture == ROCM else GPUTarget("cuda", architecture, 32)
        made = triton.compile(source, target, options)
        line |= {"bytes": len(made.kernel), "shared": made.metadata.shared}
        if source.name == "_attend" and architecture != ROCM:
            assert made.metadata.shared == shared_bytes(source, options, architecture), "the short cut is wrong"
    else:
        line["shared"] = shared_bytes(source, options, architecture)
    print(json.dumps(line))


def matrix_in(format):
    matrix = torch.ones(512, 512)
    if format is Format.FP8:
        return Weight.of_fp8(matrix.to(format.value_dtype), torch.ones(4, 4), (128, 128))
    if format is Format.MXFP4:
        return Weight.of_mxfp4(torch.ones(512, 16, 16, dtype=torch.uint8), torch.ones(512, 16, dtype=torch.uint8))
    if format.in_blocks:
        return Weight.from_stored(format, torch.ones(512, 512 // format.group_size * format.group_bytes).byte())
    return Weight.of(matrix).to(format)


def dense(format, rows, num_matrices=1):
    layer = linear.CudaLinear(HOST, [matrix_in(format)] * num_matrices, None, None, None)
    layer.add_to(torch.empty(rows, 512 * num_matrices), torch.empty(rows, 512))


def mixture(format, rows, num_experts=2, gate=SILU, biases=None):
    expert = Expert(*[matrix_in(format)] * 3, biases)
    experts = linear.CudaExperts(HOST, lambda _: expert, Routing(num_experts, 2, True), gate)
    experts.add_to(*torch.ones(2, rows, 512), torch.ones(rows, num_experts))


def pages(kv_heads, size, dtype):
    keys = torch.ones(1, kv_heads, size, 32, dtype=dtype)
    return attention.CudaCacheLayer(keys, torch.ones(1, kv_heads, 32, size, dtype=dtype))


def attend(heads, kv_heads, size, rows, dtype, norms=None, scoring=PLAIN_SCORING):
    layer = pages(kv_heads, size, dtype)
    batch = Batch.of([Span(0, range(rows), chain_parents(rows), 0, [0])])
    qkv = torch.ones(rows, (heads + 2 * kv_heads) * size)
    layer.store(qkv, torch.ones(rows, 64), norms, plans.plan_slots(batch.slots, HOST))
    layer.attend(qkv, views.plan_views(batch.visibility(), HOST), scoring=scoring)


def delta_rule(size):
    shape = DeltaShape(key_heads=16, value_heads=48, key_size=size, value_size=size, kernel_size=4)
    vectors = {
        "convolution": torch.ones(4, shape.channels),
        "decay_rates": torch.ones(48),
        "decay_bias": torch.ones(48),
    }
    rule = delta.CudaDeltaRule(DeltaWeights(shape=shape, norm=Norm(torch.ones(size), 1e-6), **vectors))
    rows = torch.ones(2, shape.channels + shape.output_size + 96)
    plan = plans.plan_scan(Scan.of_chains([0], [2]), HOST)
    rule(rows, torch.ones(1, *shape.state), torch.ones(1, *shape.history), plan)


def published_shapes():
    norm = Norm(torch.ones(512), 1e-6)
    bias = torch.ones(512)
    linear.CudaLinear(HOST, [matrix_in(Format.INT8)] * 2, [bias] * 2, norm, GELU)(torch.ones(16, 512))
    dense(Format.BF16, 1)
    dense(Format.Q4_K, 16)
    dense(Format.FP8, 64)
    mixture(Format.BF16, 16, num_experts=32)
    attend(32, 8, 128, 1, torch.bfloat16, HeadNorms(torch.ones(128), torch.ones(128), 1e-6))
    attend(24, 4, 256, 16, torch.bfloat16)
    delta_rule(128)
    race.race(torch.ones(2, 151936), np.ones(2, np.uint64))


def variants():
    """The options of gpt-oss, Gemma 4, SmolLM3 and LFM2, each of which is a branch in some kernel."""
    vector = torch.ones(512)
    mixture(Format.MXFP4, 16, gate=Gate("clamped", 1.702, 7.0), biases=[vector] * 3)
    attend(8, 1, 512, 1, torch.bfloat16, HeadNorms(vector, vector, 1e-6, values=True), Scoring(1.0, torch.ones(8)))
    layer = pages(2, 128, torch.bfloat16)
    layer.rotate(torch.ones(1, 1024), torch.ones(1, 128), HeadNorms(torch.ones(128), None, 1e-6))
    layer.store(torch.ones(1, 1024), None, None, plans.plan_slots([0], HOST))
    rowwise.normed(torch.ones(1, 512), Norm(vector, 1e-6), residual=torch.ones(1, 512))
    rule = convolution.CudaConvolution(ConvolutionWeights(torch.ones(3, 512), vector))
    rule(
        torch.ones(2, 3 * 512), torch.ones(1, 0), torch.ones(1, 2, 512), plans.plan_scan(Scan.of_chains([0], [2]), HOST)
    )


def largest_tiles():
    """A head's size is rounded up to a power of two, and 16 heads for each key head fill the tallest tile."""
    for dtype, size in itertools.product(FLOATS, (128, 256, 512)):
        attend(32, 2, size, 16, dtype)
    for format in product.FORMATS:
        if THOROUGH or not format.in_blocks or format is Format.Q6_K:
            mixture(format, 64)
    for rows, num_matrices in itertools.product((16, 32, 64, 128, 256, 512, 1024), (1, 32)):
        dense(Format.BF16, rows, num_matrices)
    rowwise.normed(torch.ones(64, 8192), Norm(torch.ones(8192), 1e-6), torch.bfloat16)
    delta_rule(256)
    race.race(torch.ones(2, 151936), np.ones(2, np.uint64))


def tallest_dense_tiles():
    dense(Format.BF16, 1024)
    layer = linear.CudaLinear(HOST, [matrix_in(Format.BF16)] * 2, [torch.ones(512)] * 2, None, SILU)
    layer(torch.empty(1024, 512))


def other_tiles():
    for dtype, size, rows, heads in itertools.product(FLOATS, (64, 256, 512), (1, 16), (2, 32)):
        attend(heads, 2, size, rows, dtype)
    for format in product.FORMATS:
        mixture(format, 1)
        dense(format, 64)


def report_all(action, cards, *, whole):
    for card in cards:
        for source, options in launches_of(action, card):
            report(source, options, card, whole=whole)


if __name__ == "__main__":
    cards = (*SMALL_CARDS, *LARGE_CARDS, ROCM) if THOROUGH else SMALL_CARDS
    report_all(published_shapes, LARGE_CARDS, whole=True)
    report_all(variants, cards if THOROUGH else SMALL_CARDS[:1], whole=True)
    report_all(largest_tiles, cards, whole=THOROUGH)
    report_all(tallest_dense_tiles, (*SMALL_CARDS[:1], ROCM), whole=True)
    report_all(other_tiles, SMALL_CARDS + LARGE_CARDS if THOROUGH else (), whole=False)
