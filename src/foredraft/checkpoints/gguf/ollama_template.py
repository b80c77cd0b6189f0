"""A chat template from Ollama's, which gets a conversation in the shape that Ollama would give it."""

import re

from foredraft.checkpoints.gguf.go_template import as_jinja, literal, refusal

_OF_A_BASE_MODEL = re.compile(r"\s*(\{\{[-\s]*\.Prompt[-\s]*\}\}\s*)?")
_THINKING = {
    "Think": "enable_thinking | default(false)",
    "IsThinkSet": "enable_thinking is defined",
    "ThinkLevel": 'reasoning_effort | default("")',
}

_MESSAGES = """
{% if not add_generation_prompt and messages[-1].role != "assistant" %}
    {{ CANNOT_END }}
{% endif %}
{% for message in messages %}
    {% set parts = [dict(type="text", text=message.content)] if message.content is string else message.content %}
    {% set content = parts | join("\\n", "text") %}
    {% if parts | rejectattr("type", "eq", "text") | list %}
        {{ NO_IMAGES }}
    {% elif go.turns and go.turns[-1].Role == message.role != "tool" %}
        {% set content = go.turns[-1].Content ~ "\\n\\n" ~ content %}
        {% set go.turns = go.turns[:-1] %}
    {% endif %}
    {% set go.turns = go.turns + [dict(Role=message.role, Content=content, Thinking="", ToolName="", ToolCalls=[])] %}
{% endfor %}
"""
_WHOLE = """
{% set system = go.turns | selectattr("Role", "eq", "system") | join("\\n\\n", "Content") %}
{% set go.root = dict(settings, System=system, Messages=go.turns) %}
{{ body(false) }}
"""
_BY_EXCHANGE = """
{% set fields = {"system": "System", "user": "Prompt", "assistant": "Response"} %}
{% set go.root = settings %}
{% for turn in go.turns if turn.Role in fields %}
    {% if turn.Role != "assistant" and go.root.Response or turn.Role == "system" and go.root.Prompt %}
        {{ body(false) }}
        {% set go.root = settings %}
    {% endif %}
    {% set go.root = dict(go.root, **{fields[turn.Role]: turn.Content}) %}
{% endfor %}
{{ body(add_generation_prompt) }}
"""


def chat_template(template: str, start: str) -> str | None:
    """`start` is the token that the tokenizer puts before a text, if any. Ollama's templates leave it out."""
    if _OF_A_BASE_MODEL.fullmatch(template):
        return None
    fields = set(re.findall(r"\.(\w+)", template))
    is_whole = "Messages" in fields
    try:
        if is_whole:
            body = as_jinja(template)
        else:
            body = as_jinja(template if "Response" in fields else template + "{{ .Response }}", _UpToResponse())
    except ValueError as error:
        reason = f"Ollama's template cannot be read ({error})"
        return f"{{{{ {refusal(reason)} }}}}"
    settings = dict.fromkeys(["System", "Prompt", "Suffix", "Response"], '""') | {"Tools": "[]"}
    settings |= {name: value for name, value in _THINKING.items() if name in fields}
    frame = "".join(map(str.strip, (_MESSAGES + (_WHOLE if is_whole else _BY_EXCHANGE)).splitlines()))
    frame = frame.replace("CANNOT_END", refusal("Ollama's templates always ask for a reply"))
    frame = frame.replace("NO_IMAGES", refusal("Ollama's templates have no place for images"))
    return (
        f"{{{{ {literal('' if template.startswith(start) else start)} }}}}"
        "{% set go = namespace(turns=[]) %}"
        f"{{% set settings = dict({', '.join(map('='.join, settings.items()))}) %}}"
        f"{{% macro body(is_open) %}}{body}{{% endmacro %}}{frame}"
    )


class _UpToResponse:
    """An older template writes one exchange. In the last, what follows the response is left to the model."""

    def __init__(self) -> None:
        self._is_behind = False

    def __call__(self, expression: str) -> str:
        if self._is_behind:
            return f'"" if is_open else {expression}'
        self._is_behind = '["Response"]' in expression
        return expression
