"""A model that recites: each token's successor is fixed, so a test knows its words, and it drafts for itself perfectly.

A conversation picks its script with the template variable `cue`. The model also answers `QUESTION` with a call,
and a tool's result of 17 degrees with `ANSWER`.
"""

import itertools

import torch

from tests.support import tiny

CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
QUESTION = "How warm is it in Oslo?"
ANSWER = "It is 17 degrees."
SCRIPTS = {
    "<1>": ["<think>", "Hm, ", "a tool.", "</think>", "<tool_call>", CALL, "</tool_call>", "</s>"],
    "<2>": ["Roses ", "are ", "<b>red</b>", "<img src=x onerror=alert(1)>", "</s>"],
    "<3>": ["ab", "cd", "ef", "ab"],
    "<4>": ['{"name": "weather", "parameters": {"city": "Rome"}}', "</s>"],
    "<5>": [ANSWER, "</s>"],
}
TEMPLATE = (
    "{% if tools %}Tools, called with <tool_call>: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "</s>{% endfor %}"
    "{% set last = messages[-1] %}{% set calls = tools and 'How warm' in last.content %}"
    "{% set answers = last.role == 'tool' and '17' in last.content %}"
    "<s>{{ '<5>' if answers else '<1>' if calls else cue | default('<2>') }}{% if opened %}<think>{% endif %}"
)


def save(folder, template=TEMPLATE, scripts=SCRIPTS, special=()):
    words, pairs = (
        tiny.tokenizer(),
        [pair for cue, script in scripts.items() for pair in itertools.pairwise([cue, *script])],
    )
    words.add_tokens(list(special), special_tokens=True)
    words.add_tokens(sorted({word for pair in pairs for word in pair if len(word) > 1} - {*special}))
    words.chat_template = template
    model = tiny.target(vocab_size=len(words), num_hidden_layers=1, max_position_embeddings=32768)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[tiny.END] = 0.1  # wherever the script is left, it would rather end
        for channel, (word, successor) in enumerate(pairs, 1):
            model.model.embed_tokens.weight[words.convert_tokens_to_ids(word)] = torch.eye(tiny.HIDDEN_SIZE)[channel]
            model.lm_head.weight[words.convert_tokens_to_ids(successor), channel] = 3
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
