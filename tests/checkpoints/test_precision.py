"""What `--weights` makes of each matrix, for plain and for quantised checkpoints."""

import pytest

from foredraft.layers.precision import Precision, report_conversions
from foredraft.ops.formats import Format
from foredraft.ops.reference import TorchOps

LAYER = "model.layers.3."
NAMES = [f"{LAYER}self_attn.q_proj.weight", f"{LAYER}self_attn.v_proj.weight", f"{LAYER}mlp.experts.down_proj"]


def formats_under(option, stored, depth=512):
    """Of queries, values, an MLP's outputs, the head and a router, which is stored in fp32."""
    precision = Precision.chosen(option, {stored: 100, Format.FP32: 1}, TorchOps().formats)
    matrices = [precision.of_matrix(name, (8, depth), stored) for name in NAMES]
    formats = [*matrices, precision.of_table("lm_head.weight", (8, depth), stored), precision.of_exact(Format.FP32)]
    return " ".join(map(str, formats))


@pytest.mark.parametrize(
    ("option", "stored", "depth", "expected"),
    [
        ("auto", Format.BF16, 512, "bf16 bf16 bf16 bf16 fp32"),
        ("int8", Format.BF16, 512, "int8 int8 int8 int8 bf16"),
        ("int4", Format.BF16, 512, "Q4_K Q6_K Q5_K Q6_K bf16"),
        ("int4", Format.BF16, 960, "Q5_0 int8 Q5_0 int8 bf16"),
        *[(option, Format.Q4_K, 512, "Q4_K Q4_K Q4_K Q4_K fp32") for option in ("auto", "int8", "int4")],
        ("int4", Format.Q3_K, 512, "Q6_K Q6_K Q6_K Q6_K fp32"),
        ("int8", Format.Q8_0, 512, "Q8_0 Q8_0 Q8_0 Q8_0 fp32"),
        ("int4", Format.Q8_0, 512, "Q4_K Q6_K Q5_K Q6_K bf16"),
        ("int4", Format.Q8_0, 960, "Q5_0 Q8_0 Q5_0 Q8_0 bf16"),
        ("bf16", Format.Q4_K, 512, "bf16 bf16 bf16 bf16 bf16"),
        ("fp32", Format.U4_G128, 512, "fp32 fp32 fp32 fp32 fp32"),
    ],
)
def test_each_matrix_gets_its_format(option, stored, depth, expected):
    assert formats_under(option, stored, depth) == expected


def test_a_table_that_is_no_head_needs_fewer_bits():
    precision = Precision(Format.Q4_K, lookups={"embedding"})
    assert [precision.of_table(name, (8, 256), Format.BF16) for name in ("embedding", "head")] == [
        Format.Q4_K,
        Format.Q6_K,
    ]


@pytest.mark.parametrize(
    ("stored", "held", "said"),
    [
        (Format.Q4_K, Format.Q4_K, None),
        (Format.Q4_K, Format.FP32, None),
        (Format.BF16, Format.Q4_K, None),
        (Format.GGUF_MXFP4, Format.MXFP4, None),
        (Format.Q3_K, Format.Q6_K, "in Q3_K, which run in a wider form"),
        (Format.Q8_0, Format.Q4_K, "its Q8_0 weights are rounded a second time"),
    ],
)
def test_the_load_tells_of_widening_and_of_rounding_twice(caplog, stored, held, said):
    report_conversions("model", {"matrix": (4096, 4096)}, lambda _: stored, {"matrix": held})
    assert [said in message for message in caplog.messages] == ([True] if said else [])
