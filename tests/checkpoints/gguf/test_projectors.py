"""A GGUF and its mmproj see an image as the model did before it was converted."""

import re

import gguf
import numpy as np
import pytest
import torch

from foredraft import LLM, ForedraftError
from foredraft.engine.prompts import encode_conversation
from tests.support import gemma, tiny, vision
from tests.support.engines import greedy
from tests.support.gguf_files import Contents
from tests.support.gguf_models import converted
from tests.support.proposals import quick_only

KINDS = {
    "idefics3": "idefics3",
    "qwen2_5_vl": "qwen2.5vl_merger",
    "qwen3_vl": "qwen3vl_merger",
    "qwen3_5": "qwen3vl_merger",
    "qwen3_5_moe": "qwen3vl_merger",
    "gemma3": "gemma3",
    "dense": "gemma4v",
    "small": "gemma4v",
    "unified": "gemma4uv",
}
TOWER_KEYS = {
    "embedding_length": "hidden_size mm_embed_dim",
    "block_count": "num_hidden_layers depth",
    "attention.head_count": "num_attention_heads num_heads",
    "attention.layer_norm_epsilon": "layer_norm_eps rms_norm_eps",
    "projector.scale_factor": "pooling_kernel_size",
    **{key: key for key in ("image_size", "patch_size", "spatial_merge_size", "window_size")},
}
# From transformers' names to those that the package's table knows, or else to the file's.
RENAMED = {
    r"embed_vision\.multimodal_embedder": "embed_vision",
    r"embed_vision(?=\.p)": "vision_embedder",
    r"model\.vision_embedder\.patch_dense": "v.patch_embd",
    r"model\.vision_embedder\.patch_ln(\d)": r"v.patch_norm.\1",
    r"model\.vision_embedder\.pos_norm": "v.patch_norm.3",
    r"model\.vision_embedder\.pos_embedding": "v.position_embd.weight",
    r"^model\.(visual|multi_modal_projector)": r"\1",
    r"^model\.vision_tower\.(?=embeddings|post_|encoder.*(layer_norm|out_proj|fc\d|_proj\.(weight|bias)))": (
        "vision_tower.vision_model."
    ),
    r"^model\.vision_tower\.encoder": "vision_model.model",
    r"\.linear\.weight|_weight$": ".weight",
    r"_table$": "_table.weight",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"visual\.merger\.norm": "v.post_ln",
    r"visual\.deepstack_merger_list\.0\.(linear_)?": "v.deepstack.0.",
    r"visual\.deepstack_merger_list\.1\.(linear_)?": "v.deepstack.2.",
}
SUFFIXES = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
QUESTION = [vision.user("See", vision.PICTURES[0])]


def stored_parts(form, name, tensor):
    if name.endswith("patch_embed.proj.weight"):
        return {"v.patch_embd.weight": tensor[:, :, 0], "v.patch_embd.weight.1": tensor[:, :, 1]}
    if form == "qwen2_5_vl" and ".qkv." in name:
        return {name.replace("qkv", part): rows for part, rows in zip("qkv", tensor.chunk(3), strict=True)}
    if "input_proj." in name:
        tensor = tensor.unflatten(1, (4, 4, 3)).permute(0, 3, 1, 2)
    elif name.startswith(("v.patch_embd.weight", "v.patch_norm.1")):
        tensor = torch.cat([tensor[..., colour::3] for colour in range(3)], dim=-1)
    elif name == "v.position_embd.weight":
        tensor = tensor.permute(1, 0, 2)
    return {name: torch.atleast_1d(tensor) + ("soft_emb_norm" in name)}


def converted_tower(form, model, processor):
    tower = model.config.vision_config.to_dict()
    keys = {key: tower[name] for key, names in TOWER_KEYS.items() for name in names.split() if name in tower}
    keys |= {"projection_dim": tiny.HIDDEN_SIZE, "projector_type": KINDS[form]}
    keys |= {key: list(getattr(processor, key)) for key in ("image_mean", "image_std")}
    if form.startswith("qwen"):
        keys |= {"n_wa_pattern": 2, "image_min_pixels": 64, "image_max_pixels": 6400}
    elif form in ("idefics3", "gemma3"):
        keys |= {"projector.scale_factor": 2, "preproc_image_size": 32}
    table, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 4), {}
    for name, tensor in model.state_dict().items():
        if re.search(r"visual\.|vision|connector\.|projector\.", name):
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            for part_name, part in stored_parts(form, name, tensor).items():
                tensors[table.get_name(part_name, try_suffixes=SUFFIXES) or part_name] = part.numpy()
    return Contents("clip", {f"clip.vision.{key}": value for key, value in keys.items()}, tensors)


def both_forms(folder, form):
    """The model's folder, and the contents of its two files."""
    if form in vision.MODELS:
        model, processor, words = vision.model(form), vision.image_processor(form), vision.tokenizer(form)
        vision.save(folder, model)
    else:
        model, processor, words = gemma.vision_model(form), gemma.image_processor(form, 280), gemma.tokenizer(form)
        for part in (model, processor, words):
            part.save_pretrained(folder)
    placeholder = "<|image_pad|>" if form.startswith("qwen") else "<image>"
    tokens = [token.replace("<image>", placeholder) for token in words.convert_ids_to_tokens(range(len(words)))]
    keys = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * tiny.START + [3] * (len(tokens) - tiny.START),
        "tokenizer.ggml.padding_token_id": model.config.text_config.pad_token_id,
        "tokenizer.chat_template": words.chat_template.replace("<image>", placeholder),
    }
    return folder, converted(model).edited(keys), converted_tower(form, model, processor)


def seen(model, **options):
    """The prompt, its image's rows, and the reply."""
    llm = LLM(model, drafter="none", **options)
    engine = llm._engine
    rows = engine.target.vision.see(vision.PICTURES[0], None, b"", lambda: None)
    return encode_conversation(engine, QUESTION).tokens, rows, llm.chat(QUESTION, greedy(6)).token_ids


def assert_alike(ours, expected):
    assert (ours[0], ours[2]) == (expected[0], expected[2])
    np.testing.assert_allclose(ours[1], expected[1], atol=1e-4)


@pytest.mark.parametrize("form", quick_only(KINDS, "idefics3", "qwen3_vl"))
def test_an_image_gives_the_same_prompt_rows_and_reply(tmp_path, form):
    folder, text, tower = both_forms(tmp_path / "folder", form)
    tower.write(tmp_path / "mmproj-F32.gguf")
    assert_alike(seen(text.write(tmp_path / "model-F32.gguf")), seen(folder))


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return both_forms(tmp_path_factory.mktemp("folder"), "idefics3")


def test_a_named_file_may_be_quantised_and_have_the_older_names(smolvlm, tmp_path):
    _, text, tower = smolvlm
    model = text.write(tmp_path / "model.gguf")
    matrices = [name for name in tower.tensors if name.endswith(("attn_q.weight", "ffn_up.weight", "fc.weight"))]
    tower = tower.edited(tensors={name: tower.quantised("Q8_0").tensors[name] for name in matrices})
    other = {"up": "down", "down": "up"}
    older = {re.sub(r"(?<=ffn_)\w+", lambda part: other[part[0]], name): each for name, each in tower.tensors.items()}
    file, exact = tower.edited(tensors=older).write(tmp_path / "a"), tower.dequantised().write(tmp_path / "b")
    assert_alike(seen(model, mmproj=file), seen(model, mmproj=exact))


@pytest.mark.parametrize(
    ("keys", "options", "cause"),
    [
        (None, {}, "has no mmproj file; .* --mmproj"),
        ({}, {"mmproj": "none"}, "under --mmproj none"),
        ({"clip.vision.projection_dim": 8}, {}, "its rows have 8 numbers"),
        ({"clip.vision.projector_type": "pixtral"}, {}, "the projector 'pixtral'"),
    ],
)
def test_without_a_usable_mmproj_text_runs_and_an_image_is_told_why(smolvlm, tmp_path, keys, options, cause):
    folder, text, tower = smolvlm
    if keys is not None:
        tower.edited(keys).write(tmp_path / "mmproj-model.gguf")
    llm, words = (
        LLM(text.write(tmp_path / "model.gguf"), drafter="none", **options),
        [{"role": "user", "content": "Hi"}],
    )
    ours, expected = (each.chat(words, greedy(4)) for each in (llm, LLM(folder, drafter="none")))
    assert (ours.prompt_tokens, ours.token_ids) == (expected.prompt_tokens, expected.token_ids)
    with pytest.raises(ForedraftError, match=cause):
        llm.chat(QUESTION)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"clip.vision.projector_type": "gemma3"}, {}, "not for the architecture llama"),
        ({"clip.vision.block_count": 10**9}, {}, "block_count .* must be from 1 to 256"),
        ({"clip.vision.image_std": [1.0]}, {}, "three colours"),
        ({}, {"v.post_ln.bias": None}, "lacks the tensor for model.vision_model.post_layernorm.bias"),
        ({}, {"v.class_embd": np.ones(3, np.float32)}, "the unknown tensor v.class_embd"),
        ({}, {"v.post_ln.bias": np.ones(3, np.float32)}, r"v.post_ln.bias in F32 of shape \[3\]"),
    ],
)
def test_a_named_file_that_cannot_serve_stops_the_start(smolvlm, tmp_path, keys, tensors, cause):
    _, text, tower = smolvlm
    with pytest.raises(ForedraftError, match=cause):
        LLM(text.write(tmp_path / "model.gguf"), mmproj=tower.edited(keys, tensors).write(tmp_path / "tower.gguf"))


def test_the_flag_wants_a_projector_and_a_gguf(foredraft, smolvlm, tmp_path):
    folder, text, _ = smolvlm
    file = text.write(tmp_path / "model.gguf")
    for model, mmproj, cause in (
        (file, "gone", "no file gone"),
        (file, file, "no model's"),
        (folder, file, "for GGUF"),
    ):
        assert cause in foredraft("generate", "hi", "--model", str(model), "--mmproj", str(mmproj)).err
