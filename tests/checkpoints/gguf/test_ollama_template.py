import random
from contextlib import suppress

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from foredraft.checkpoints.gguf.go_template import as_jinja
from foredraft.checkpoints.gguf.ollama_template import chat_template

ROLES = {"s": "system", "u": "user", "a": "assistant"}
EXCHANGE = "{{ if .System }}<{{ .System }}>{{ end }}{{ if .Prompt }}[{{ .Prompt }}]{{ end }}={{ .Response }};"
WHOLE = """{{- $system := "" }}
{{- range $i, $_ := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 -}}
  {{- if eq .Role "system" }}{{ $system = printf "%s%v!" $system .Content }}{{ continue }}
  {{- else if or (eq .Role "user" "tool") $.Tools }}[{{ $system }}{{ .Content }}]{{ $system = "" }}
    {{- if $last }}={{ end }}
  {{- else }}={{ .Content }}{{ if not $last }};{{ end }}
    {{- range .ToolCalls }}{{ json .Function.Arguments }}{{ end }}
  {{- end }}
{{- end }}"""


def render(template, talk="u1", start="", **options):
    turns = [{"role": ROLES[word[0]], "content": word} for word in talk.split()]
    options = {"add_generation_prompt": True, **options}
    return render_jinja_template([turns], chat_template=chat_template(template, start), **options)[0][0]


@pytest.mark.parametrize(
    ("template", "talk", "expected"),
    [
        (EXCHANGE, "s1 u1 a1 u2", "<s1>[u1]=a1;[u2]="),
        (EXCHANGE, "u1 u2 s1 u3", "[u1\n\nu2]=;<s1>[u3]="),
        ("Q {{ .Prompt }}\nA ", "u1 a1 u2", "Q u1\nA a1Q u2\nA "),
        (WHOLE, "s1 u1 a1 u2", "[s1!u1]=a1;[u2]="),
        (WHOLE, "u1 a1", "[u1]=a1"),
        ('{{ range .Messages }}{{ if eq .Thinking "" }}{{ len .ToolCalls }}{{ end }}{{ end }}', "u1", "0"),
        ("{{ .System }}{{ len .Messages }}", "s1 u1 s2 u2", "s1\n\ns24"),
        (
            '{% a %} {#\r\né😀\\ {{/* }} */}}{{ "}}\\n" }}{{ `\\n"` }} \n{{- -1 -}} \n.',
            "u1",
            '{% a %} {#\r\né😀\\ }}\n\\n"-1.',
        ),
        ("{{ with .System }}{{ . }}{{ else }}{{ .Prompt | len }}{{ end }}", "u1 a1 s1 u2", "2a1s1"),
        ("{{ range .Tools }}x{{ else }}{{ (index .Messages 0).Role }}{{ end }}", "u1", "user"),
        (
            "{{ $x := 1 }}{{ range $m := .Messages }}{{ $x := $m.Role }}{{ $x }}{{ break }}{{ end }}{{ $x }}",
            "u1 a1",
            "user1",
        ),
    ],
)
def test_a_conversation_is_written_as_ollama_would(template, talk, expected):
    assert render(template, talk) == expected


def test_the_start_token_comes_once():
    assert render("[{{ .Prompt }}]", start="<s>") == render("<s>[{{ .Prompt }}]", start="<s>") == "<s>[u1]"


def test_the_last_reply_is_closed_or_continued():
    assert render(EXCHANGE, "u1 a1", add_generation_prompt=False) == "[u1]=a1;"
    assert render(EXCHANGE, "u1 a1", add_generation_prompt=False, continue_final_message=True) == "[u1]=a1"
    with pytest.raises(TemplateError, match="always ask for a reply"):
        render(EXCHANGE, add_generation_prompt=False)


def test_an_image_is_not_dropped():
    turns = [{"role": "user", "content": [{"type": "text", "text": "What is this?"}, {"type": "image"}]}]
    with pytest.raises(TemplateError, match="no place for images"):
        render_jinja_template([turns], chat_template=chat_template(EXCHANGE, ""), add_generation_prompt=True)


def test_the_switch_for_thinking_reaches_it():
    template = "{{ if and .IsThinkSet (not .Think) }}off{{ else }}on{{ end }}"
    assert [render(template), render(template, enable_thinking=False)] == ["on", "off"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ if .Prompt }}", "no end"),
        ("{{ .Prompt", "not closed"),
        ("{{ $unknown }}", "malformed"),
        ('{{ define "x" }}{{ end }}', "'define'"),
        ("{{ novel .Prompt }}", "calls novel"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(template, cause):
    with pytest.raises(TemplateError, match=cause):
        render(template)


def test_a_damaged_template_gives_no_other_error():
    generator = random.Random(0)
    outcomes = []
    for _ in range(300):
        cut = generator.randrange(len(WHOLE))
        with suppress(ValueError):
            outcomes.append(as_jinja(WHOLE[:cut] + WHOLE[cut + generator.randint(1, 12) :]))
    assert 0 < len(outcomes) < 300
