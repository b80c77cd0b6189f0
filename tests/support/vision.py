"""Tiny vision models, and transformers' own way from messages to their inputs."""

import base64
import copy
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support import tiny

SPECIAL_TOKENS = ["<image>", "<|vision_start|>", "<|vision_end|>", "<fake_token_around_image>", "<end_of_utterance>"]
IMAGE, VISION_START, VISION_END = range(tiny.VOCAB_SIZE, tiny.VOCAB_SIZE + 3)
VOCAB_SIZE = tiny.VOCAB_SIZE + len(SPECIAL_TOKENS)

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' and m.role != 'system' %}MARK{% endif %}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
"""Like SmolVLM's first template, it loses the text of a message that is a string."""

_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
_QWEN2_TOWER = _TOWER | {"out_hidden_size": tiny.HIDDEN_SIZE, "window_size": 16, "fullatt_block_indexes": [1]}
_QWEN3_TOWER = _TOWER | {"out_hidden_size": tiny.HIDDEN_SIZE, "num_position_embeddings": 25}
_TILE_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_TILE_TOWER |= {"image_size": 16, "patch_size": 4}


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}}


MODELS = {
    "qwen2_5_vl": (_rope(1, 2, 3), _QWEN2_TOWER),
    "qwen3_vl": (_rope(4, 3, 3) | {"head_dim": 20}, _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]}),
    "qwen3_5": (tiny.HYBRID, _QWEN3_TOWER),
    "qwen3_5_moe": (tiny.HYBRID | tiny.EXPERTS | tiny.SHARED_EXPERT, _QWEN3_TOWER),
    "idefics3": ({"model_type": "llama"}, _TILE_TOWER),
    "smolvlm": ({"model_type": "llama"}, _TILE_TOWER),
}


def is_tiled(model_type):
    return model_type in ("idefics3", "smolvlm")


def model(model_type):
    text, tower = copy.deepcopy(MODELS[model_type])
    text = tiny.TEXT_FIELDS | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 1024} | text
    marks = {"vision_start_token_id": VISION_START, "vision_end_token_id": VISION_END}
    own = {"scale_factor": 2, "pad_token_id": None} if is_tiled(model_type) else marks
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, image_token_id=IMAGE, tie_word_embeddings=False, **own
    )
    options = {"experts_implementation": "eager"} if "moe" in model_type else {}
    return tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config, **options), seed=3)


def image_processor(model_type):
    if is_tiled(model_type):
        return transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=6400)


def tokenizer(model_type):
    made = tiny.tokenizer()
    made.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    mark = "<image>" if is_tiled(model_type) else "<|vision_start|><image><|vision_end|>"
    made.chat_template = TEMPLATE.replace("MARK", mark)
    return made


def save(folder, reference):
    """As these models are published: the template for images is in chat_template.json, not with the tokenizer."""
    model_type, own = reference.config.model_type, tokenizer(reference.config.model_type)
    reference.save_pretrained(folder)
    image_processor(model_type).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own.chat_template}))
    own.chat_template = tiny.TEMPLATE
    own.save_pretrained(folder, save_jinja_files=False)
    return folder


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    return folder


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def data_url(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def user(*parts):
    """A message of texts and pictures, in OpenAI's shape."""
    return {
        "role": "user",
        "content": [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": data_url(part)}}
            for part in parts
        ],
    }


PICTURES = [picture(64, 40, 1), picture(24, 56, 2), picture(16, 16, 3)]
CONVERSATION = [
    {"role": "system", "content": "Look."},
    user("Compare", PICTURES[0], PICTURES[1]),
    {"role": "assistant", "content": "They differ."},
    user(PICTURES[2], "And this?"),
]


def reference_inputs(model_type):
    """For `CONVERSATION`. Qwen's processor classes need torchvision, so their one rule is spelled out here."""
    words, images = tokenizer(model_type), image_processor(model_type)
    mark = "<image>" if is_tiled(model_type) else "<|vision_start|><image><|vision_end|>"
    text = f"<s>s:Look.</s><s>u:Compare{mark}{mark}</s><s>a:They differ.</s><s>u:{mark}And this?</s><s>a:"
    if is_tiled(model_type):
        processor = transformers.Idefics3Processor(images, words, image_seq_len=4)
        return dict(processor(images=[PICTURES], text=[text], return_tensors="pt"))
    pixels = images(images=PICTURES, return_tensors="pt")
    runs = ["<image>" * (int(grid.prod()) // 4) for grid in pixels["image_grid_thw"]]
    ids = torch.tensor([words.encode(text.replace("<image>", "{}").format(*runs))])
    return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE).int(), **pixels}


def continued(inputs, tokens):
    """The inputs of a whole sequence that starts with their prompt."""
    padding = (0, len(tokens) - inputs["input_ids"].shape[1])
    longer = {key: value for key, value in inputs.items() if key != "attention_mask"}
    if "mm_token_type_ids" in inputs:
        longer["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], padding)
    return longer | {"input_ids": torch.tensor([tokens])}
