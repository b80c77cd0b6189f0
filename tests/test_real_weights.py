"""SmolLM2's real weights, with the bundled drafter and with the others."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, Qwen2_5_VLVisionConfig, Qwen2VLImageProcessorPil

from foredraft import SamplingParams
from foredraft.bench.prompt_sets import prompt_sets
from foredraft.chat.conversation import with_images
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.core.config import DEFAULT_MODEL, EngineConfig
from foredraft.drafters.selection import BUNDLED_FOLDER, select_drafters
from foredraft.engine.loading import load
from foredraft.engine.prompts import encode_conversation, encode_prompts
from tests.support import families, tiny, vision
from tests.support.engines import SMOLLM2_135M, complete, drain, engine_with, greedy

MEASURE_MEMORY = """
import json, psutil
from foredraft import LLM, SamplingParams

llm, most = LLM(), 0
for delta in llm.stream([{"role": "user", "content": "Tell a story."}], SamplingParams(temperature=0, max_tokens=40)):
    most = max(most, psutil.Process().memory_info().rss)
print(json.dumps([most, delta.completion.accept_length]))
"""


@pytest.fixture(scope="module")
def loaded():
    return load(EngineConfig(drafter="bundled"))


def run(loaded, num_prompts, max_tokens, draft_tokens, batch_size):
    engine = engine_with(loaded, loaded.drafters[0] if draft_tokens else None, draft_tokens, max_num_seqs=batch_size)
    ((_, prompts),) = prompt_sets(["gsm8k"], num_prompts)
    completions = complete(engine, [each.tokens for each in encode_prompts(engine, prompts)], greedy(max_tokens))
    return [completion.token_ids for completion in completions], [completion.steps for completion in completions]


def bundled_bytes():
    return sum(path.stat().st_size for path in BUNDLED_FOLDER.iterdir())


def test_the_bundled_drafter_is_at_most_32_mb():
    assert 1e6 < bundled_bytes() <= 32e6


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("draft_tokens", "num_prompts", "batch_sizes"),
    [pytest.param(5, 8, (1, 4, 8), marks=pytest.mark.thorough), (15, 4, (1, 4))],
)
def test_tokens_are_plain_decodings_and_steps_do_not_depend_on_the_batch(
    loaded, draft_tokens, num_prompts, batch_sizes
):
    plain, plain_steps = run(loaded, num_prompts, 24, 0, num_prompts)
    runs = [run(loaded, num_prompts, 24, draft_tokens, batch_size) for batch_size in batch_sizes]
    steps = runs[0][1]
    assert runs == [(plain, steps)] * len(batch_sizes)
    assert sum(plain_steps) / sum(steps) > 1.6


@pytest.mark.real_model
@pytest.mark.parametrize("weights", [pytest.param("bf16", marks=pytest.mark.thorough), "int4"])
def test_trees_give_plain_decodings_tokens_in_far_fewer_steps(loaded, weights):
    loaded = loaded if weights == "bf16" else load(EngineConfig(weights=weights))
    (plain, plain_steps), (drafted, steps) = (run(loaded, 2, 48, draft_tokens, 1) for draft_tokens in (0, "auto"))
    assert drafted == plain
    assert sum(plain_steps) / sum(steps) > 1.3  # how much more depends on what rows cost on this machine


@pytest.mark.real_model
def test_resident_memory_is_the_weights_the_pages_and_at_most_600_mb():
    process = subprocess.run([sys.executable, "-c", MEASURE_MEMORY], capture_output=True, text=True, check=True)
    resident, accept_length = json.loads(process.stdout)
    target_bytes, page_bytes = 361_821_120 * 2, 32 * 32 * 5 * 64 * 2 * 2
    assert target_bytes < resident < target_bytes + bundled_bytes() + 3 * page_bytes + 600e6
    assert accept_length > 1


def with_drafter(loaded, drafter, **options):
    config = replace(loaded.config, drafter=drafter, **options)
    return replace(loaded, config=config).with_drafters(select_drafters(config, None, loaded.target.spec))


def assert_seeded_output_is_plain(loaded, drafters):
    prompts = [loaded.tokenizer.encode(text) for text in ("One, two, one, two, one,", "def add(a, b):", "The sea")]
    each = [
        SamplingParams(max_tokens=20, temperature=0.7, seed=1),
        SamplingParams(max_tokens=14, top_p=0.9, top_k=40, seed=2, frequency_penalty=0.5),
        greedy(9),
    ]

    def run_all(engine):
        replies = list(map(engine.submit, prompts, each))
        drain(engine)
        return [reply.token_ids for reply in replies]

    plain = run_all(engine_with(loaded, max_num_seqs=1))
    for name in drafters:
        drafter = with_drafter(loaded, name).drafters[0]
        assert [run_all(engine_with(loaded, drafter, 3, max_num_seqs=size)) for size in (1, 3)] == [plain, plain]


@pytest.mark.real_model
def test_seeded_output_is_plain_decodings_with_real_drafters(loaded):
    assert_seeded_output_is_plain(loaded, ["bundled", "ngram", SMOLLM2_135M])


@pytest.mark.real_model
@pytest.mark.thorough
def test_seeded_output_is_plain_decodings_with_random_drafters_of_the_other_methods(tmp_path):
    family = families.save_family(tmp_path, 49152, hidden_size=576, num_hidden_layers=1)
    small = load(EngineConfig(model=SMOLLM2_135M, drafter="none"))
    assert_seeded_output_is_plain(small, [family[method] for method in ("dflash2", "dspark", "eagle3")])


@pytest.mark.real_model
@pytest.mark.thorough
def test_on_an_interleaved_twin_each_drafter_gets_its_own_layout_and_its_whole_accept_length(loaded, tmp_path):
    original = Checkpoint(DEFAULT_MODEL).folder
    ernie = {"architectures": ["Ernie4_5ForCausalLM"], "model_type": "ernie4_5", "head_dim": 64}
    tensors = tiny.interleaved(load_file(original / "model.safetensors"), 64)
    twin = load(EngineConfig(model=tiny.edited_copy(original, tmp_path / "twin", ernie, tensors), drafter="none"))
    expected = run(loaded, 3, 40, 3, 3)
    reordered = tiny.interleaved(load_file(BUNDLED_FOLDER / "model.safetensors"), 64)
    for layout, tensors in (("split-half", {}), ("interleaved", reordered)):
        folder = tiny.edited_copy(
            BUNDLED_FOLDER, tmp_path / layout, dict.fromkeys(["is_neox_style", "rope_is_neox_style"]), tensors
        )
        pair = with_drafter(twin, folder)
        assert (pair.layout.name, "probe" in pair.layout.source) == (layout, True)
        assert run(pair, 3, 40, 3, 3) == expected
    assert sum(run(with_drafter(twin, folder, draft_rope="split-half"), 3, 40, 3, 3)[1]) > 1.2 * sum(expected[1])


def mrope_twin(folder):
    """Qwen2.5-VL with SmolLM2 as its text model and a tiny random tower: the same function on text."""
    original = Checkpoint(DEFAULT_MODEL)
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 960}
    config = {
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
        "vision_config": tower,
        "image_token_id": 3,  # <repo_name>, which no chat has
    }
    visual = tiny.randomised(AutoModel.from_config(Qwen2_5_VLVisionConfig(**tower)), seed=0).state_dict()
    tensors = {f"visual.{name}": (0.1 if "merger.mlp.2" in name else 1) * t.bfloat16() for name, t in visual.items()}
    for layer, (name, size) in itertools.product(range(32), {"q": 960, "k": 320, "v": 320}.items()):
        tensors[f"model.layers.{layer}.self_attn.{name}_proj.bias"] = torch.zeros(size)
    tiny.edited_copy(original.folder, folder, config, tensors)
    Qwen2VLImageProcessorPil().save_pretrained(folder)
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    content = "(message.content if message.content is string else '<repo_name>' + message.content[1].text)"
    (folder / "chat_template.jinja").write_text(template.replace("message['content']", content))
    return folder


@pytest.mark.real_model
@pytest.mark.thorough
def test_an_mrope_twin_has_the_originals_tokens_and_steps(loaded, tmp_path):
    assert run(load(EngineConfig(model=mrope_twin(tmp_path))), 3, 24, 3, 3) == run(loaded, 3, 24, 3, 3)


@pytest.mark.real_model
@pytest.mark.thorough
def test_on_an_mrope_twin_the_accept_length_holds_up_after_an_image(tmp_path):
    twin = load(EngineConfig(model=mrope_twin(tmp_path)))
    ((_, prompts),) = prompt_sets(["gsm8k"], 16)

    def accept_length(images):
        engine = engine_with(twin, twin.drafters[0], 5)
        encoded = [encode_conversation(engine, [with_images(prompt.messages[0], images)]) for prompt in prompts]
        replies = [engine.submit(prompt.tokens, greedy(96), prompt.see()) for prompt in encoded]
        drain(engine)
        lag = len(encoded[0].tokens) - encoded[0].see().position(len(encoded[0].tokens))[0]
        assert lag == (64 - 8) * len(images)
        return sum(len(reply.token_ids) - 1 for reply in replies) / sum(reply.steps for reply in replies)

    with_image, without = accept_length([vision.picture(224, 224)]), accept_length([])
    assert without > 1.8
    assert with_image == pytest.approx(without, rel=0.1)
