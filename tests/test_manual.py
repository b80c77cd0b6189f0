"""The manual's examples run on tiny models, its links lead somewhere, and its reference is complete.

A name is a folder if one exists, so the examples run as written, in a folder where each hub id is a tiny model.
"""

import argparse
import csv
import io
import json
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from foredraft import LLM, models
from foredraft.core.config import DEFAULT_MODEL
from foredraft.engine.loading import load
from foredraft.prompts import read_prompts
from foredraft.server.embedded import embedded_server
from tests.support import surface, tiny, vision
from tests.support.engines import greedy, loaded_target, logits_in_chunks
from tests.support.training import counted_time

__all__ = ["counted_time"]

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LOCAL_URL = re.compile(r"http://127\.0\.0\.1:\d+")
NUM_REVIEWS = 200

ONLY_PARSED = (
    "make ",
    "pip install ",
    "docker ",
    "sudo ",
    "foredraft serve Qwen/Qwen3-8B ",  # for a GPU
    "foredraft serve --replicas ",  # starts Ray
    "foredraft serve gemma-3-4b-it-Q4_K_M.gguf ",  # tests/checkpoints/gguf/test_projectors.py loads such a pair
    "python benchmarks/",  # these time real models
    "python -m benchmarks.",
)
LLAMA_CPP = ("python convert_hf_to_gguf.py ", "llama-server ")
"""With those above, the beginnings of the commands that cannot run here. Any other is run."""

MARKED = {
    "thorough": ("--tensor-parallel-size", "--peer"),  # each starts another process with PyTorch
    "slow": ("http://127.0.0.1:", "foredraft train ", "--concurrency", "reviews.csv"),
}
SHORTENED = {
    "generate": "--max-tokens 4",
    "chat": "--max-tokens 4",
    "bench": "--max-tokens 4",
    "train": "--minutes 0.2 --prompts questions.jsonl",
}


class Block(NamedTuple):
    page: str
    language: str
    text: str


BLOCKS = [Block(page.stem, *found) for page in PAGES for found in FENCED.findall(page.read_text(encoding="utf-8"))]


def examples(language):
    return [
        pytest.param(
            block.text,
            id=f"{block.page}: {block.text.splitlines()[0][:50].strip()}",
            marks=[
                getattr(pytest.mark, mark)
                for mark, signs in MARKED.items()
                if any(sign in block.text for sign in signs)
            ],
        )
        for block in BLOCKS
        if block.language == language
    ]


def defined_by(marker):
    (block,) = (block for block in BLOCKS if block.language == "python" and marker in block.text)
    exec(block.text, names := {})
    return names


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The models and files that the examples name."""
    folder, sizes = tmp_path_factory.mktemp("home"), {"vocab_size": 3600}  # for an example's token ids
    model = tiny.save_target(folder / DEFAULT_MODEL, tiny.target(**sizes, max_position_embeddings=2304))
    for size in ("135M", "1.7B"):
        (folder / f"HuggingFaceTB/SmolLM2-{size}-Instruct").symlink_to(model)
    vision.save(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", vision.model("idefics3"))
    tiny.save_drafter(folder / "bundled-drafter", tiny.drafter(**sizes))
    shutil.copy(ROOT / "tests/data/pictures/cat.jpg", folder)
    (folder / "question.txt").write_text("Why is the sky blue?\n")
    (folder / "reviews.csv").write_text("text\n" + "".join(f"Review {number}\n" for number in range(NUM_REVIEWS)))
    (records,) = (block.text for block in BLOCKS if (block.page, block.language) == ("formats", "json"))
    for name in ("questions.jsonl", "train-gsm8k.jsonl", "requests.jsonl"):
        (folder / name).write_text(records)
    return folder


@pytest.fixture(scope="module")
def server_url(home):
    """The server of the guide's first example."""
    example = next(block.text for block in BLOCKS if block.page == "serving")
    program, command, *arguments = shlex.split(example)
    assert (program, command) == ("foredraft", "serve")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        with embedded_server([*arguments, "--port", "0", "--api-key", "none", "--max-model-len", "512"]) as server:
            patch.undo()
            yield server.url


@pytest.fixture
def localised(home, monkeypatch, request, counted_time):
    """Moves into `home`, and gives a function that points an example at the test's server."""
    monkeypatch.chdir(home)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda name, *_, **__: pytest.fail(f"no tiny {name}"))
    monkeypatch.setattr("foredraft.drafters.selection.BUNDLED_FOLDER", home / "bundled-drafter")
    monkeypatch.setattr("foredraft.bench.bandwidth._READ_BYTES", 1 << 20)
    monkeypatch.setattr("foredraft.doctor.examination._REPLY_TOKENS", 8)
    # One server really listens. The other `serve` commands stop once their engine is loaded.
    monkeypatch.setattr("foredraft.server.run.serve", load_and_close)
    return lambda text: LOCAL_URL.sub(lambda _: request.getfixturevalue("server_url"), text)


def load_and_close(config, *_):
    loaded = load(config)
    with closing(loaded.target.group):
        loaded.engine()


def test_every_block_is_of_a_kind_that_is_checked():
    assert {block.language for block in BLOCKS} == {"sh", "python", "json", "csv", "toml"}
    json_pages = [block.page for block in BLOCKS if block.language == "json"]
    assert json_pages == ["formats", "models"]  # the examples' file of prompts, and a key of config.json
    lines = [line for block in BLOCKS if block.language == "sh" for line in block.text.splitlines()]
    assert [start for start in ONLY_PARSED + LLAMA_CPP if not any(line.startswith(start) for line in lines)] == []


@pytest.mark.parametrize("text", examples("csv"))
def test_a_table_gives_the_prompts_that_a_csv_reader_sees(text, tmp_path):
    (tmp_path / "p.csv").write_text(text)
    expected = [row["prompt"] for row in csv.DictReader(io.StringIO(text))]
    assert [prompt.raw_text for prompt in read_prompts(tmp_path / "p.csv")] == expected


@pytest.mark.parametrize("text", examples("toml"))
def test_codexs_settings_are_those_that_the_check_of_clients_runs(text):
    settings, checked = tomllib.loads(text), runpy.run_path(str(ROOT / "tools/clients/check.py"))["CODEX_CONFIG"]
    checked = tomllib.loads(checked.format(model='"local"', url='"http://127.0.0.1:8000/v1"'))
    assert settings == {key: checked[key] for key in ("model", "model_provider", "model_providers")}


@pytest.mark.parametrize("text", examples("python"))
def test_a_python_example_runs(text, localised, capsys):
    exec(localised(text), names := {})
    if "reviews.csv" in text:
        lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert sorted(line["row"] for line in lines) == list(range(NUM_REVIEWS))
        assert all(names["Review"].model_validate(line["review"], strict=True) for line in lines)
        assert len(list(filter(None, text.splitlines()))) < 10


@pytest.mark.parametrize("text", examples("sh"))
def test_a_shell_example_runs(text, localised, foredraft):
    llama_cpp = LlamaCpp()
    for line in localised(text).splitlines():
        program, *words = shlex.split(line, comments=True)
        if line.startswith(LLAMA_CPP):
            llama_cpp.check(program, words)
            continue
        if line.startswith(ONLY_PARSED):
            PARSERS[program](words)
            continue
        assert program == "foredraft", f"run `{line}` here, or list it in ONLY_PARSED"
        stdin = ""
        if "<" in words:
            *words, _, name = words
            stdin = Path(name).read_text()
        words += SHORTENED.get(words[0], "").split() + ["--peer-api-key", "none"] * ("--peer" in words)
        outcome = foredraft(*words, stdin=stdin)
        if words[0] == "doctor":  # a random drafter is not healthy
            assert (outcome.status, "as configured" in outcome.out) == (1, True), outcome.err
        elif words[0] == "generate" and "--out" in words:
            written = Path(words[words.index("--out") + 1])
            assert (outcome.status, outcome.out, bool(written.read_text())) == (0, "", True), outcome.err
            for path in Path().glob(f"{written}*"):  # another example may name it too
                path.unlink()
        else:
            assert (outcome.status, bool(outcome.out)) == (0, words[0] != "serve"), outcome.err


def parse_ours(words):
    surface.COMMANDS[words[0]].make_context(words[0], words[1:])


def parse_make(words):
    makefile = (ROOT / "Makefile").read_text()
    for word in words:
        assert (f"$({word.partition('=')[0]})" if "=" in word else f"\n{word}:") in makefile


def parse_pip(words):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    _, requirement = words
    assert set(re.findall(r"\[(\w+)\]", requirement)) <= extras.keys()


def parse_python(words):
    """A benchmark hands the flags that it does not know to `bench`."""
    script = f"{words[1].replace('.', '/')}.py" if words[0] == "-m" else words[0]
    source = (ROOT / script).read_text()
    known = {*re.findall(r'add_argument\(\s*"(--[\w-]+)"', source)}
    known |= surface.flags("bench").keys() if "parse_known_args" in source else set()
    assert set(re.findall(r"--[\w-]+", " ".join(words))) <= known


def parse_deployment(words):
    assert all((ROOT / word).exists() for word in words if word.startswith("deploy/"))


PARSERS = {"foredraft": parse_ours, "make": parse_make, "pip": parse_pip, "python": parse_python}
PARSERS |= {"docker": parse_deployment, "sudo": parse_deployment}


class LlamaCpp:
    """The flags with which llama.cpp f5e6915 ran a drafter of ours, and what they need of the folder that they name."""

    def __init__(self):
        self._configs = {}  # by the file that each was converted to

    def check(self, program, words):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        if program == "llama-server":
            self._check_server(parser, words)
        else:
            self._check_converter(parser, words[1:])

    def _check_converter(self, parser, words):
        parser.add_argument("folder", type=Path)
        for flag in ("--target-model-dir", "--outtype", "--outfile"):
            parser.add_argument(flag, required=True)
        given = parser.parse_args(words)
        config = self._configs[given.outfile] = json.loads((given.folder / "config.json").read_text())
        assert (config["architectures"], "dflash_config" in config) == (["DFlashDraftModel"], True)
        assert config["dtype"] == {"bf16": "bfloat16", "f32": "float32"}[given.outtype]

    def _check_server(self, parser, words):
        for flag in ("-m", "-md", "--spec-type", "--spec-draft-n-max"):
            parser.add_argument(flag, required=True)
        given = parser.parse_args(words)
        assert (given.spec_type, given.m in self._configs) == ("draft-dflash", False)
        assert int(given.spec_draft_n_max) == self._configs[given.md]["block_size"] - 1


@torch.no_grad()
def test_the_added_model_has_the_logits_of_transformers(tmp_path, monkeypatch):
    (source,) = (block.text for block in BLOCKS if "ARCHITECTURES = " in block.text)
    (tmp_path / "added").mkdir()
    (tmp_path / "added" / "helium.py").write_text(source)
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path / "added")])
    reference = tiny.target("helium", head_dim=12)
    tokens = tiny.random_tokens(40, seed=0)
    logits, _ = logits_in_chunks(loaded_target(tiny.save_target(tmp_path, reference)).target, tokens, 16)
    torch.testing.assert_close(logits, reference(torch.tensor([tokens])).logits[0], atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_the_added_config_key_scales_rope_as_transformers_does(tiny_llama, tmp_path):
    (key,) = (block.text for block in BLOCKS if (block.page, block.language) == ("models", "json"))
    added, tokens = json.loads(f"{{{key}}}"), tiny.random_tokens(40, seed=0)
    logits, _ = logits_in_chunks(loaded_target(tiny.edited_copy(tiny_llama, tmp_path, added)).target, tokens, 40)
    scaled, plain = (model(torch.tensor([tokens])).logits[0] for model in (tiny.target(**added), tiny.target()))
    torch.testing.assert_close(logits, scaled, atol=1e-3, rtol=1e-3)
    assert not torch.allclose(scaled, plain, atol=1e-2)


@pytest.mark.parametrize("draft_tokens", [3, "auto"])
def test_the_added_drafter_drafts_and_changes_no_token(tiny_llama, draft_tokens, monkeypatch):
    monkeypatch.setitem(sys.modules, "foredraft.drafters.repeat", SimpleNamespace(**defined_by("class RepeatDrafter")))
    monkeypatch.setattr("foredraft.drafters.methods.KEYWORD_METHODS", ("repeat",))
    llm = LLM(tiny_llama, drafter="repeat", draft_tokens=draft_tokens)
    params = greedy(40, logit_bias={7: 4}, ignore_eos=True)  # so that a token often repeats
    (plain,), (drafted,) = (llm.generate([[1, 2, 3]], replace(params, speculate=each)) for each in (False, True))
    assert drafted.token_ids == plain.token_ids
    assert draft_tokens == "auto" or drafted.steps < plain.steps  # a planner goes by the clock


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_files_and_make_targets_that_the_manual_names_exist():
    spans = {span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page))}
    paths = [span for span in spans if re.fullmatch(r"(\w+/)+\w+\.(py|cpp|h)", span)]
    assert [path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "src/foredraft"))] == []
    for span in spans:
        if span.startswith("make "):
            parse_make(shlex.split(span)[1:])


def test_the_guide_for_switching_has_only_our_commands_and_flags_in_our_column():
    rows = [line.split(" | ") for line in prose(ROOT / "docs/switching.md").splitlines() if line.startswith("| `")]
    spans = [shlex.split(span.partition(" < ")[0]) for _, ours in rows for span in re.findall(r"`([^`]+)`", ours)]
    commands = [words[1:] for words in spans if words[0] == "foredraft"]
    assert len(commands) > 15
    for words in commands:
        parse_ours(words)
    flags = {flag for command in surface.COMMANDS for flag in surface.flags(command)}
    assert {words[0] for words in spans if words[0].startswith("-")} <= flags


def test_pages_that_the_code_names_exist():
    files = [
        path for folder in ("src", "benchmarks") for kind in ("py", "md") for path in (ROOT / folder).rglob(f"*.{kind}")
    ]
    named = {name for path in files for name in re.findall(r"\bdocs/[\w/]+\.md", path.read_text(encoding="utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_has_every_flag_and_route_and_no_other_flag():
    reference = "\n".join(prose(page) for page in PAGES if page.parent.name == "reference")
    flags = {flag for command in surface.COMMANDS for flag in surface.flags(command)} | {"--help", "--version"}
    flags |= {"--install-completion", "--show-completion"}
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", reference)) == flags
    assert {path for _, path in surface.routes()} <= set(re.findall(r"`(?:GET |POST )?(/[^`]*)`", reference))
