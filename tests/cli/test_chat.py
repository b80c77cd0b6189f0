import os
import subprocess
import sys

import pytest

from foredraft import LLM
from tests.support import scripted


@pytest.fixture
def chat(foredraft, tiny_llama, monkeypatch):
    """Gives the outcome, and the conversations that reached the model, without its own turns."""
    asked, stream = [], LLM.stream

    def noting(llm, messages, *arguments, **options):
        asked.append([(each["role"], each["content"]) for each in messages if each["role"] != "assistant"])
        return stream(llm, messages, *arguments, **options)

    def run(lines, *flags):
        sizes = ["--max-tokens", 8, "--max-model-len", 256]
        return foredraft("chat", tiny_llama, "--drafter", "none", *sizes, *flags, stdin="\n".join(lines)), asked

    monkeypatch.setattr(LLM, "stream", noting)
    return run


def test_the_system_message_outlives_clear_and_can_be_changed_and_removed(chat):
    lines = ["a", "/clear", "b", "/system Be  long.", "c", "/system", "/system off", "d", "/BYE", "never"]
    outcome, asked = chat(lines, "--system", "Be brief.")
    assert asked == [
        [("system", "Be brief."), ("user", "a")],
        [("system", "Be brief."), ("user", "b")],
        [("system", "Be  long."), ("user", "b"), ("user", "c")],
        [("user", "b"), ("user", "c"), ("user", "d")],
    ]
    assert (outcome.status, outcome.err.count("[system: Be  long.]")) == (0, 2)


def test_a_mistyped_command_does_not_reach_the_model(chat):
    outcome, asked = chat(["/cleer", "/bye.", "/", "/clear it all", "/think hard", "/think", "/help"])
    assert (asked, outcome.out, outcome.status, outcome.err.count("error: ")) == ([], "", 2, 6)
    assert all(text in outcome.err for text in ("did you mean /clear?", "no switch", "/system TEXT"))


def test_ollamas_set_is_answered_with_ours(foredraft, tiny_llama):
    assert "did you mean /system or /think?" in foredraft("chat", tiny_llama, stdin="/set nothink\n").err


def test_a_message_can_begin_with_a_slash(chat):
    _, asked = chat(["//bye now", "/usr/bin is big", "// a comment", "/* another */"])
    assert [text for _, text in asked[-1]] == ["/bye now", "/usr/bin is big", "// a comment", "/* another */"]


def test_every_reply_has_the_format(chat):
    outcome, _ = chat(["a", "b"], "--choice", "yes")
    assert outcome.out == "yes\nyes\n"


def test_think_sets_the_templates_switch(foredraft, tmp_path):
    template = "{{ messages[-1].content }}<s>{{ '<2>' if enable_thinking is false else '<5>' }}"
    model = [scripted.save(tmp_path, template), "--drafter", "none", "--max-model-len", 256]
    outcome = foredraft("chat", *model, stdin="/think off\na\n/think\nb\n")
    assert [line[:5] for line in outcome.out.splitlines()] == ["Roses", "It is"]


@pytest.mark.slow
def test_the_shell_is_told_of_a_commands_flags():
    asking = {"_FOREDRAFT_COMPLETE": "complete_bash", "COMP_WORDS": "foredraft generate --sc", "COMP_CWORD": "2"}
    told = subprocess.run([sys.executable, "-m", "foredraft"], env=os.environ | asking, capture_output=True, text=True)
    assert told.stdout.split() == ["--schema"]
