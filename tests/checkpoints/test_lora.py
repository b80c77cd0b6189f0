"""LoRA adapters, against PEFT."""

import hashlib
import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from foredraft import LLM, ForedraftError
from foredraft.checkpoints import packed_cache
from foredraft.cli.options import TargetOptions
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.engine.prompts import encode_conversation
from foredraft.ops.formats import Format
from tests.support import dense, tiny, vision
from tests.support.adapters import edit_settings, loaded_with, logits_of, our_logits, relative_error, trained
from tests.support.architectures import check_bit_identity, check_drafting, check_logits, check_ranks
from tests.support.engines import complete, engine_with, greedy, logits_in_chunks
from tests.support.gguf_files import ROUND_SIZES, Contents
from tests.support.gguf_models import converted, in_pairs

TABLES = ["embed_tokens", "lm_head"]
MATRICES = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
UNLIKE = {
    "rank_pattern": {"v_proj": 1, r"^model\.layers\.1\..*": 5},
    "alpha_pattern": {r"0\.mlp\.up_proj": 20, "proj": 99},
}
GGUF_KEYS = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 5.0}
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def biased():
    return tiny.target(**dense.BIASED)


def tied():
    return tiny.target(tie_word_embeddings=True)


WHOLLY_CHECKED = {
    "DoRA with biases": (biased, {"use_dora": True, "bias": "all", "target_modules": [*MATRICES, "lm_head"]}),
    "tied tables and fused matrices": (
        lambda: tiny.target("phi3", pad_token_id=None, tie_word_embeddings=True),
        {"target_modules": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj", *TABLES]},
    ),
}
CASES = {
    "patterns": (tiny.target, {"use_rslora": True, "target_modules": MATRICES, **UNLIKE}),
    "its own biases": (biased, {"lora_bias": True, "layers_to_transform": [1], "target_modules": MATRICES}),
    "one of two tied tables": (tied, {"target_modules": ["embed_tokens"]}),
    "DoRA on a tied head": (tied, {"target_modules": ["lm_head"], "use_dora": True}),
    "a copied embedding": (tied, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "a copied head": (tied, {"modules_to_save": ["lm_head"]}),
    "copies that stay tied": (tied, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "token rows": (tied, {"trainable_token_indices": tiny.random_tokens(90, 0)[:3]}),
    "a hybrid": (tiny.hybrid, {"target_modules": r".*(attn|shared_expert)\.\w*proj\w*"}),
    "interleaved rows": (lambda: tiny.target("ernie4_5"), {}),
    "a scaled embedding": (
        lambda: tiny.target("gemma3_text", head_dim=16),
        {"target_modules": [*MATRICES, "embed_tokens"]},
    ),
}


def saved(folder, model, **settings):
    base = tiny.save_target(folder / "base", model)
    return base, folder / "adapter", trained(model, folder / "adapter", base, **settings)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("plain"), tiny.target(**ROUND_SIZES))


@pytest.fixture
def copied(plain, tmp_path):
    return shutil.copytree(plain[1], tmp_path / "adapter")


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLLY_CHECKED)
def test_with_drafts_and_ranks(name, tmp_path):
    build, settings = WHOLLY_CHECKED[name]
    _, adapter, reference = saved(tmp_path, build(), **settings)
    check_logits(adapter, reference, tolerance=3e-4)
    check_bit_identity(adapter)
    check_drafting(adapter)
    check_ranks(adapter)


@pytest.mark.parametrize("name", CASES)
def test_logits_are_pefts(name, tmp_path):
    build, settings = CASES[name]
    base, adapter, reference = saved(tmp_path, build(), **settings)
    torch.testing.assert_close(our_logits(loaded_with(base, lora=adapter)), logits_of(reference), rtol=0, atol=3e-4)


def test_the_rows_that_a_drafter_copies_are_the_adapted_heads(tmp_path):
    _, adapter, _ = saved(tmp_path, tied(), target_modules=["lm_head"], use_dora=True)
    head = loaded_with(adapter).target.head
    torch.testing.assert_close(head.rows([5, 0]), head(torch.eye(tiny.HIDDEN_SIZE)).T[[5, 0]])


def test_the_bases_drafter_keeps_drafting(tiny_llama, tiny_drafter, tmp_path):
    trained(tiny.target(), tmp_path, tiny_llama)
    engines = LLM(tmp_path, drafter=tiny_drafter, draft_tokens=3), LLM(tmp_path, drafter="none"), LLM(tiny_llama)
    drafted, alone, bases = (llm.generate("Hello", greedy(12, ignore_eos=True))[0].token_ids for llm in engines)
    assert drafted == alone != bases


@pytest.mark.parametrize("settings", [{"modules_to_save": TABLES}, {"trainable_token_indices": [tiny.VOCAB_SIZE]}])
def test_added_tokens_come_with_its_tokenizer_and_settings(settings, tmp_path):
    base, model = tiny.save_target(tmp_path / "base", tied()), tied()
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 1, mean_resizing=False)
    reference = trained(model, adapter := tmp_path / "adapter", base, **settings)
    words = tiny.tokenizer()
    words.add_special_tokens({"eos_token": "<done>"})
    words.chat_template = "{{ messages[0].content }}<done>"
    words.save_pretrained(adapter)
    (adapter / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.3}))
    loaded = loaded_with(adapter)
    tokens = encode_conversation(engine_with(loaded), [{"role": "user", "content": "Hi"}]).tokens
    assert tokens[2:] == [tiny.VOCAB_SIZE]
    assert tiny.VOCAB_SIZE in loaded.tokenizer.end_tokens
    assert loaded.tokenizer.sampling_defaults == {"temperature": 0.3}
    torch.testing.assert_close(our_logits(loaded, tokens), logits_of(reference, tokens), rtol=0, atol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["dspark", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("dflash2", "eagle3"))]
)
def test_added_tokens_leave_a_drafters_guesses_as_they_were(method, tiny_llama, tiny_family, tmp_path):
    """The adapter changes nothing but the vocabulary, whose new token is never the best."""
    model = tiny.target()
    model.resize_token_embeddings(tiny.VOCAB_SIZE + 1, mean_resizing=False)
    model.lm_head.weight.data[-1] = 0
    trained(model, tmp_path, tiny_llama, lora_alpha=0)
    guesses = []
    for name in (tiny_llama, tmp_path):
        loaded = load(EngineConfig(model=name, drafter=tiny_family[method], draft_tokens=3, draft_weights="fp32"))
        (drafter,) = loaded.drafters
        drafter.propose = partial(_noting, drafter.propose, drafts := [])
        complete(loaded.engine(), [[1, 2, 3]], greedy(6, ignore_eos=True))
        guesses.append(drafts)
    assert guesses[0] == guesses[1] != []
    (reply,) = complete(loaded.engine(), [[1, tiny.VOCAB_SIZE]], greedy(3, logit_bias={tiny.VOCAB_SIZE: 100}))
    assert reply.token_ids == [tiny.VOCAB_SIZE] * 3


def _noting(propose, drafts, *arguments):
    found = propose(*arguments)
    drafts += [draft.tokens for draft in found]
    return found


def test_a_template_alone_goes_before_the_bases(copied):
    (copied / "chat_template.jinja").write_text("\ufeff{{ messages[0].content }}!")
    loaded = loaded_with(copied)
    assert (
        loaded.tokenizer.decode(encode_conversation(engine_with(loaded), [{"role": "user", "content": "Hi"}]).tokens)
        == "Hi!"
    )


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["smolvlm", "qwen2_5_vl"])
@torch.no_grad()
def test_a_vision_tower_is_adapted_too(model_type, tmp_path):
    base = vision.save(tmp_path / "base", model := vision.model(model_type))
    reference = trained(model, tmp_path / "adapter", base)
    loaded = loaded_with(tmp_path / "adapter")
    prompt = encode_conversation(engine_with(loaded), vision.CONVERSATION)
    logits, _ = logits_in_chunks(loaded.target, prompt.tokens, 70, timeline=prompt.see())
    torch.testing.assert_close(logits, reference(**vision.reference_inputs(model_type)).logits[0], rtol=0, atol=1e-3)


def test_a_small_update_survives_bf16(tmp_path):
    model = tiny.target().bfloat16()
    base = tiny.save_target(tmp_path / "base", model)
    model.float()
    reference = trained(model, tmp_path / "adapter", base, lora_alpha=0.003, target_modules=["lm_head"])
    adapted = loaded_with(tmp_path / "adapter")
    change, expected = our_logits(adapted) - our_logits(loaded_with(base)), logits_of(reference) - logits_of(model)
    assert adapted.target.format is Format.BF16
    assert relative_error(change, expected) < 0.1


def test_cached_weights_never_mix_a_base_with_its_adapters(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_cache, "LEAST_BYTES", 0)
    base, adapter, reference = saved(tmp_path, model := tiny.target(**ROUND_SIZES), modules_to_save=["lm_head"])
    beside = trained(model, tmp_path / "beside", base)
    for _ in range(2):
        for folder, expected in ((base, model), (adapter, reference), (tmp_path / "beside", beside)):
            loaded = loaded_with(folder, weights="int8")
            assert loaded.target.cached_as
            assert relative_error(our_logits(loaded), logits_of(expected)) < 0.1
    assert relative_error(logits_of(model), logits_of(reference)) > 0.3


@pytest.mark.thorough
def test_on_a_gpus_kernels(tmp_path, monkeypatch):
    monkeypatch.delenv("FOREDRAFT_DEVICE")
    _, adapter, reference = saved(tmp_path, tiny.target(num_hidden_layers=1), target_modules=[*MATRICES, *TABLES])
    assert relative_error(our_logits(loaded_with(adapter, backend="cuda")), logits_of(reference)) < 1e-3


def test_a_pickle_with_the_adapters_name_in_its_tensors(plain, copied):
    tensors = load_file(copied / "adapter_model.safetensors")
    (copied / "adapter_model.safetensors").unlink()
    torch.save(
        {name.replace(".weight", ".default.weight"): each for name, each in tensors.items()},
        copied / "adapter_model.bin",
    )
    assert torch.equal(our_logits(loaded_with(copied)), our_logits(loaded_with(plain[1])))


def as_gguf(folder, head_size=16):
    modules = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output"}
    tensors = {}
    for name, tensor in load_file(folder / "adapter_model.safetensors").items():
        if name.endswith("embedding_A"):
            tensors["token_embd.weight.lora_a"] = tensor.T.numpy()
        elif name.endswith("embedding_B"):
            tensors["token_embd.weight.lora_b"] = tensor.numpy()
        elif "lora_" in name:
            layer, _, module, half, _ = name.split(".")[4:]
            tensor = in_pairs(tensor, head_size) if module in ("q_proj", "k_proj") and half == "lora_B" else tensor
            own = modules.get(module, "ffn_" + module.removesuffix("_proj"))
            tensors[f"blk.{layer}.{own}.weight.{half.lower()}"] = tensor.numpy()
    return Contents("llama", GGUF_KEYS, tensors)


def test_on_a_gguf_in_either_form(tmp_path):
    model = tiny.target(**ROUND_SIZES)
    _, adapter, reference = saved(tmp_path, model, target_modules=[*MATRICES, "k_proj", "embed_tokens"])
    base = converted(model).write(tmp_path / "base.gguf")
    quantised = converted(model).quantised("Q8_0").write(tmp_path / "base-Q8_0.gguf")
    for lora in (adapter, as_gguf(adapter).write(tmp_path / "lora.gguf")):
        torch.testing.assert_close(our_logits(loaded_with(base, lora=lora)), logits_of(reference), rtol=0, atol=3e-4)
        loaded = loaded_with(quantised, lora=lora)
        assert loaded.target.formats["model.layers.0.self_attn.q_proj.weight"] is loaded_with(quantised).target.format
        assert relative_error(our_logits(loaded), logits_of(reference)) < 0.1
        assert torch.equal(our_logits(loaded, chunk=1), our_logits(loaded))


def test_the_layer_of_an_ollama_model(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    layers = []
    for kind, contents in {"model": converted(tiny.target(**ROUND_SIZES)), "adapter": as_gguf(plain[1])}.items():
        path = contents.write(tmp_path / "blobs" / kind)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        path.rename(path.with_name(f"sha256-{digest}"))
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    (folder := tmp_path / "manifests/registry.ollama.ai/library/tuned").mkdir(parents=True)
    (folder / "tiny").write_text(json.dumps({"layers": layers}))
    torch.testing.assert_close(our_logits(loaded_with("tuned:tiny")), logits_of(plain[2]), rtol=0, atol=3e-4)
    with pytest.raises(ForedraftError, match="only one can be applied"):
        LLM("tuned:tiny", lora=plain[1])


def test_a_gguf_whose_rows_and_columns_the_converter_reordered(tmp_path):
    """Each update is converted whole, and then factored again."""
    model = tiny.target("qwen3_5_text", **tiny.HYBRID)
    _, adapter, reference = saved(tmp_path, model, target_modules=["in_proj_qkv", "out_proj"], layers_to_transform=[0])
    base = converted(model).write(tmp_path / "base.gguf")
    halves, tensors = load_file(adapter / "adapter_model.safetensors"), {}
    for module, stored in (("in_proj_qkv", "blk.0.attn_qkv.weight"), ("out_proj", "blk.0.ssm_out.weight")):
        name = f"model.layers.0.linear_attn.{module}"
        matrix = model.get_submodule(name).weight.data
        down, up = (halves[f"base_model.model.{name}.lora_{half}.weight"] for half in "AB")
        matrix.copy_(up @ down)
        left, sizes, right = torch.linalg.svd(torch.from_numpy(converted(model).tensors[stored]))
        tensors |= {f"{stored}.lora_a": right[:3].numpy(), f"{stored}.lora_b": (left[:, :3] * sizes[:3]).numpy()}
    lora = Contents("qwen35", GGUF_KEYS, tensors).write(tmp_path / "lora.gguf")
    torch.testing.assert_close(our_logits(loaded_with(base, lora=lora)), logits_of(reference), rtol=0, atol=3e-4)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"keys": {"general.type": "model"}}, "no LoRA adapter"),
        ({"keys": {"adapter.alora.invocation_tokens": [1]}}, "aLoRA"),
        ({"tensors": {"blk.0.attn_q.weight.lora_b": None}}, "two matrices of one rank for blk.0.attn_q"),
        ({"tensors": {"blk.0.attn_q.weight.lora_a": torch.ones(3, 9).numpy()}}, r"does not fit.*\[64, 9\]"),
        ({"tensors": {"blk.9.attn_q.weight.lora_a": torch.ones(3, 9).numpy()}}, "there is no 'blk.9"),
    ],
)
def test_a_gguf_that_cannot_be_applied_is_named(plain, tmp_path, edit, named):
    base = converted(tiny.target(**ROUND_SIZES)).write(tmp_path / "base.gguf")
    with pytest.raises(ForedraftError, match=named):
        LLM(base, lora=as_gguf(plain[1]).edited(**edit).write(tmp_path / "lora.gguf"))


def test_a_wrong_base_is_named(plain, copied, tiny_llama, caplog):
    base, adapter, _ = plain
    with pytest.raises(ForedraftError, match=f"does not fit {tiny_llama}: it takes .* it was trained for {base}"):
        LLM(tiny_llama, lora=adapter)
    caplog.clear()
    loaded_with(base, lora=adapter)
    assert "trained for" not in caplog.text
    edit_settings(copied, base_model_name_or_path="someone/Another-1B")
    loaded_with(base, lora=copied)
    assert "was trained for someone/Another-1B" in caplog.text


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type 'IA3'"),
        ({"task_type": "SEQ_CLS"}, {}, "task_type"),
        ({"init_lora_weights": "pissa"}, {}, "'pissa'"),
        ({"alora_invocation_tokens": [1]}, {}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, {}, "layer_replication"),
        ({"use_something_new": True}, {}, "use_something_new"),
        ({"r": 4}, {}, "the rank 4"),
        ({"lora_alpha": "much"}, {}, "lora_alpha in adapter_config"),
        ({"rank_pattern": {"(": 1}}, {}, "the pattern"),
        ({"use_dora": True}, {}, "lora_magnitude_vector"),
        ({"revision": "v2"}, {}, "revision v2"),
        ({"base_model_name_or_path": None}, {}, "names no base"),
        ({"base_model_name_or_path": "unsloth/model-bnb-4bit"}, {}, "bitsandbytes"),
        ({}, {f"{Q_PROJ}.lora_B.weight": None}, "needs a matrix lora_B"),
        ({}, {f"{Q_PROJ}.lora_E": torch.ones(3)}, "lora_E"),
        ({}, {"base_model.model.score.weight": torch.ones(2, 64)}, "there is no score"),
        ({}, {"base_model.model.model.layers.0.mlp.experts.lora_A.weight": torch.ones(3, 64)}, "experts"),
    ],
)
def test_what_cannot_be_applied_is_named(copied, keys, tensors, named):
    edit_settings(copied, **keys)
    tensors = load_file(copied / "adapter_model.safetensors") | tensors
    save_file(
        {name: each.clone() for name, each in tensors.items() if each is not None}, copied / "adapter_model.safetensors"
    )
    with pytest.raises(ForedraftError, match=named):
        LLM(copied, drafter="none")


def test_an_empty_adapter_and_a_second_one_are_refused(copied):
    save_file({}, copied / "adapter_model.safetensors")
    with pytest.raises(ForedraftError, match="no LoRA tensors"):
        LLM(copied)
    assert TargetOptions(lora=["one"]).config().lora == "one"
    with pytest.raises(ForedraftError, match="takes one adapter"):
        TargetOptions(lora=["one", "two"]).config()
