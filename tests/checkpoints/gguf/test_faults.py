"""A file that cannot be run gets one line that names the cause, and its sizes are never trusted."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft import ForedraftError
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.gguf import header
from foredraft.checkpoints.gguf.container import Container
from foredraft.target.spec import TargetSpec
from foredraft.target.tensor_naming import check_weights, own_weights
from tests.support.gguf_models import MODELS, converted
from tests.support.work import fuzzing, peak_bytes

NORM = "output_norm.weight"
ONES = np.ones(64, np.float32)
EXTREMES = [0, 1, 3, 255, 2**16, 2**20, 2**31 - 1, 2**32 - 1]


def check(path):
    """All that a load does before it reads a matrix."""
    checkpoint = Checkpoint(path)
    spec = TargetSpec.read(checkpoint)
    weights = own_weights(checkpoint, spec)
    check_weights(weights, spec.as_stored(weights), warns=False)


def fault_of(path):
    """None if it has none."""
    try:
        check(path)
    except ForedraftError as error:
        message = str(error)
    else:
        return None
    assert message.isprintable()
    assert len(message) < 600
    assert "config.json" not in message
    return message


@pytest.fixture(scope="module")
def sound(tmp_path_factory, llama):
    """The bytes of a file, and how many of them are its header."""
    path = llama.edited({"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.token_type": [1, 1]}).write(
        tmp_path_factory.mktemp("sound") / "model.gguf"
    )
    return path.read_bytes(), int(gguf.GGUFReader(path).data_offset)


def test_keys_and_tensors_are_what_the_packages_own_reader_finds(tmp_path, llama):
    keys = {"texts": ["", "é😀", "a\0b"], "flags": [True, False], "signed": -3, "halves": [0.5, 1.5], "text": "x"}
    path = llama.quantised("Q5_0").edited(keys).write(tmp_path / "model.gguf")
    container, reference = Container(path), gguf.GGUFReader(path)
    assert list(container.metadata) == list(reference.fields)
    for key, field in reference.fields.items():
        assert container.metadata[key] == pytest.approx(field.contents())
    assert container.metadata["llama.attention.layer_norm_rms_epsilon"] == 1e-6
    assert {name: container.read(name).numpy().tobytes() for name in container.tensors} == {
        tensor.name: tensor.data.tobytes() for tensor in reference.tensors
    }


def test_a_vocabulary_is_not_decoded_for_the_config_and_the_tensors(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(header, "_strings", lambda content: pytest.fail("an array of strings was decoded"))
    assert fault_of(llama.write(tmp_path / "model.gguf")) is None


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({".block_count": 3}, {}, "lacks the tensor model.layers.2."),
        ({".block_count": 1}, {}, "unknown tensor blk.1."),
        ({".block_count": 2**31}, {}, "block_count in {} must be from 1 to 1,024, not 2147483648"),
        ({".embedding_length": 2**30}, {}, "hidden_size in its header must be less than"),
        ({".embedding_length": 128}, {}, "but its header implies [259, 128]"),
        ({".embedding_length": "64"}, {}, "must be a whole number, not '64'"),
        ({".context_length": None}, {}, "lacks the key llama.context_length"),
        ({".attention.head_count": [4, 2]}, {}, "must be the same in all layers"),
        ({".attention.causal": False}, {}, "attention.causal in {} must be True"),
        ({".attention.layer_norm_rms_epsilon": float("nan")}, {}, "must be finite"),
        ({".attention.clamp_kqv": 8.0}, {}, "the key 'llama.attention.clamp_kqv', which may change its output"),
        ({"prism.hadamard.version": 1}, {}, "the key 'prism.hadamard.version'"),
        ({".rope.dimension_count": 8}, {}, "rope.dimension_count in {} must be 16"),
        ({".rope.scaling.type": "longrope"}, {}, "must be none, linear or yarn"),
        ({".rope.scaling.attn_factor": 1.2}, {}, "attn_factor in {} must be 1.0"),
        ({".expert_count": 8}, {}, "only without experts"),
        ({"general.type": "adapter"}, {}, "is an adapter"),
        ({}, {NORM: None}, "lacks the tensor model.norm.weight"),
        ({}, {"token_embd.weight": None}, "lacks the tensor token_embd.weight"),
        ({}, {"output.bias": np.ones(259, np.float32)}, "unknown tensor lm_head.bias"),
        ({}, {"blk.0.attn_q.scale": ONES}, "unknown tensor model.layers.0.attn_q.scale"),
        ({}, {"stray": ONES}, "unknown tensor stray"),
        ({}, {"a\nb": ONES}, r"it has the name 'a\nb'"),
        ({}, {NORM: np.ones(64, np.int32)}, "as I32, an unsupported quantisation"),
        ({}, {"rope_freqs.weight": ONES}, "rope_freqs must have a number above 0 for each of 8"),
        ({}, {"blk.0.attn_k.weight": np.ones((17, 64), np.float32)}, "must be whole heads of 16 rows"),
    ],
)
def test_what_would_change_the_output_is_refused_by_name(tmp_path, llama, keys, tensors, cause):
    path = llama.edited(keys, tensors).write(tmp_path / "model.gguf")
    assert cause.format(path) in fault_of(path)


@pytest.mark.parametrize(
    ("name", "cause"), [("mamba", "'mamba', which is not supported; use one of"), ("clip", "mmproj")]
)
def test_an_unknown_architecture(tmp_path, llama, name, cause):
    assert cause in fault_of(type(llama)(name, {}, llama.tensors).write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gemma4 small", ".embedding_length_per_layer_input"),
        ("qwen3_5", ".ssm.inner_size"),
        ("lfm2", ".shortconv.l_cache"),
    ],
)
def test_a_size_that_an_outline_would_allocate_is_bounded(tmp_path, name, key):
    path = converted(MODELS[name]()).edited({key: 6 << 28}).write(tmp_path / "model.gguf")
    assert f"{key} in {path} must be from 1 to" in fault_of(path)


def patched(content, offset, layout, value):
    return content[:offset] + struct.pack(layout, value) + content[offset + struct.calcsize(layout) :]


def after(content, name):
    return content.index(name.encode()) + len(name)


DAMAGE = {
    "is no GGUF file": lambda content: b"<!DOCTYPE html>" + content,
    "does not begin with GGUF": lambda content: b"",
    "its header goes on to byte": lambda content: content[:100],
    "the tensor 'output.weight' goes on to byte": lambda content: content[:-40],
    "version 1": lambda content: patched(content, 4, "<I", 1),
    "is big-endian": lambda content: patched(content, 4, ">I", 3),
    "claims 1,099,511,627,776 tensors": lambda content: patched(content, 8, "<Q", 2**40),
    "claims 1,099,511,627,776 keys": lambda content: patched(content, 16, "<Q", 2**40),
    "goes on to byte 9,223,372,036,854,775,840": lambda content: patched(content, 24, "<Q", 2**63),
    "items in its arrays": lambda content: patched(content, after(content, "ggml.tokens") + 8, "<Q", 2**50),
    "a key of the unknown type 77": lambda content: patched(content, after(content, "block_count"), "<I", 77),
    "axes in the tensor": lambda content: patched(content, after(content, NORM), "<I", 5),
    f"the tensor '{NORM}' goes on": lambda content: patched(content, after(content, NORM) + 4, "<Q", 2**62),
    "in the unknown type 200": lambda content: patched(content, after(content, NORM) + 12, "<I", 200),
    "in Q4_K cannot have the shape [64]": lambda content: patched(content, after(content, NORM) + 12, "<I", 12),
    "is not aligned": lambda content: patched(content, after(content, NORM) + 16, "<Q", 1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_without_a_large_allocation(tmp_path, sound, cause):
    (path := tmp_path / "model.gguf").write_bytes(DAMAGE[cause](sound[0]))
    assert cause in fault_of(path)
    assert peak_bytes(lambda: fault_of(path)) < 1 << 22


def test_a_download_that_is_still_mostly_zeros(tmp_path, sound):
    """Download managers make the whole file first, and zeros read as empty strings."""
    content, _ = sound
    (path := tmp_path / "model.gguf").write_bytes(
        content[: after(content, "ggml.tokens") + 16].ljust(len(content), b"\0")
    )
    assert "cut off or damaged" in fault_of(path)


def test_parts_that_do_not_belong_together(tmp_path, llama):
    llama.write(tmp_path / "model.gguf", tensors_per_part=8)
    first, second, third = sorted(tmp_path.iterdir())
    third.write_bytes(second.read_bytes())
    assert f"{third} is not part 3 of 3" in fault_of(first)
    second.unlink()
    assert f"{second} is missing, which is part 2 of 3" in fault_of(first)
    assert "is one of 3 parts, but its name does not say so" in fault_of(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_that_changes_after_it_was_opened_is_not_read(tmp_path, llama):
    container = Container(llama.write(tmp_path / "model.gguf"))
    container.path.write_bytes(b"GGUF")
    assert container.metadata["tokenizer.ggml.tokens"][-1] == "<mask>"
    with pytest.raises(ForedraftError, match="it has changed"):
        container.read(NORM)


@fuzzing(30)
@given(st.data())
def test_any_bytes_in_a_header_give_a_model_or_one_line(tmp_path_factory, sound, data):
    content, header_bytes = sound
    for _ in range(data.draw(st.integers(1, 3))):
        value = data.draw(st.sampled_from([*EXTREMES, 2**63, 2**64 - 1]))
        layout = "<B" if value < 256 else "<I" if value < 2**32 else "<Q"
        content = patched(content, data.draw(st.integers(0, header_bytes)), layout, value)
    (path := tmp_path_factory.getbasetemp() / "fuzzed.gguf").write_bytes(content)
    fault = fault_of(path)
    assert fault is None or str(path) in fault


@pytest.fixture(scope="module")
def every_model():
    return [converted(model()) for model in MODELS.values()]


@pytest.mark.thorough
@fuzzing(40)
@given(st.data())
def test_any_key_or_shape_gives_a_model_or_one_line(tmp_path_factory, every_model, data):
    contents = every_model[data.draw(st.integers(0, len(every_model) - 1))]
    if data.draw(st.booleans()):
        key = data.draw(st.sampled_from([key for key in contents.keys if not key.startswith("tokenizer.")]))
        value = data.draw(st.sampled_from([*EXTREMES, None, -1, -0.5, 1e30, "x", True, [0], [2, 0, 1, 7], ["x"]]))
        contents = contents.edited({key: value})
    else:
        shape = data.draw(st.none() | st.lists(st.sampled_from([1, 2, 7, 72]), min_size=1, max_size=3))
        name = data.draw(st.sampled_from(list(contents.tensors)))
        contents = contents.edited(tensors={name: shape and np.ones(shape, np.float32)})
    path = contents.write(tmp_path_factory.getbasetemp() / "fuzzed.gguf")
    fault = fault_of(path)
    assert fault is None or str(path) in fault
