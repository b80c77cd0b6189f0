"""A GGUF file's tokenizer is the one that it was converted from."""

import io
import json
from dataclasses import replace

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from foredraft.chat.conversation import Dialogue
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.gguf import vocabulary_cache
from foredraft.checkpoints.gguf.container import Container
from foredraft.checkpoints.gguf.vocabulary import build_tokenizer
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.core.config import DEFAULT_MODEL
from foredraft.core.errors import CheckpointError
from tests.support import tiny
from tests.support.gguf_models import converted
from tests.support.lines import varied_lines

KEY = "tokenizer.ggml."
CONTROLS = ["<s>", "</s>", "<|im_end|>", "<|im_start|>"]
WORDS = ["<think>", "«café»"]
LINES = varied_lines([*CONTROLS, *WORDS])
TEXTS = varied_lines(["and"], 1200)[1000:]
QUESTION = Dialogue.of([{"role": "user", "content": "a</s>b"}])
# As the models' own tokenizer.json files have them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture(scope="module")
def contents():
    return converted(tiny.target())


@pytest.fixture
def load(contents, tmp_path):
    def load(keys=None, **source):
        checkpoint = Checkpoint(contents.edited(keys).write(tmp_path / "model.gguf"))
        checkpoint.gguf.source = replace(checkpoint.gguf.source, **source)
        return Tokenizer(checkpoint)

    return load


def keys_of(original, pre):
    added = original.get_added_tokens_decoder()
    kinds = {id: TokenType.CONTROL if token.special else TokenType.USER_DEFINED for id, token in added.items()}
    ids = range(original.get_vocab_size())
    merges = json.loads(original.to_str())["model"]["merges"]
    return {
        f"{KEY}pre": pre,
        f"{KEY}tokens": [original.id_to_token(id) for id in ids],
        f"{KEY}token_type": [int(kinds.get(id, TokenType.NORMAL)) for id in ids],
        f"{KEY}merges": [" ".join(pair) for pair in merges],
        f"{KEY}bos_token_id": original.token_to_id("<s>"),
        f"{KEY}eos_token_id": original.token_to_id("</s>"),
    }


def split_by(pattern):
    return [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]


@pytest.fixture(scope="module")
def trained():
    """Its merges cross every border between words, so that any other way to split text gives other ids."""
    original = tokenizers.Tokenizer(models.BPE())
    original.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    original.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    original.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    )
    original.add_special_tokens(CONTROLS)
    original.add_tokens(WORDS)
    return original


def ids_of(ours, lines):
    return [ours.encode(line, templated=True) for line in lines]


@pytest.mark.parametrize(
    ("pre", "steps", "whole_words", "composes"),
    [
        ("gpt-2", [pre_tokenizers.ByteLevel(False)], False, False),
        ("smollm", [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)], False, False),
        ("dbrx", split_by(LLAMA3), False, False),
        ("llama-bpe", split_by(LLAMA3), True, False),
        ("qwen2", split_by(LLAMA3.replace("{1,3}", "")), False, True),
        ("tekken", split_by(TEKKEN), True, False),
    ],
)
def test_byte_level_ids_and_text_are_the_originals(load, trained, pre, steps, whole_words, composes):
    parts = json.loads(trained.to_str())
    parts["model"] |= {"ignore_merges": whole_words, "merges": parts["model"]["merges"][:-200]}
    original = tokenizers.Tokenizer.from_str(json.dumps(parts))
    original.pre_tokenizer = pre_tokenizers.Sequence(steps)
    original.normalizer = normalizers.NFC() if composes else None
    ours = load(keys_of(original, pre))
    ids = ids_of(ours, LINES)
    assert ids == [original.encode(line).ids for line in LINES]
    texts = [normalizers.NFC().normalize_str(line) for line in LINES] if composes else LINES
    assert [ours.decode(each, ours.special_tokens.values()) for each in ids] == texts


@pytest.mark.real_model
def test_the_default_models_ids_are_those_of_its_tokenizer_json(load):
    original = tokenizers.Tokenizer.from_file(str(Checkpoint(DEFAULT_MODEL).find("tokenizer.json")))
    lines = varied_lines([token.content for token in original.get_added_tokens_decoder().values()])
    ours = load(keys_of(original, "smollm"))
    assert ids_of(ours, lines) == [original.encode(line).ids for line in lines]


def pieces(prefix, symbols=()):
    """A SentencePiece model, and its keys."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=prefix,
        user_defined_symbols=list(symbols),
        num_threads=1,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    tokens = [original.id_to_piece(id) for id in range(len(original))]
    kinds = [TokenType.BYTE if original.is_byte(id) else TokenType.NORMAL for id in range(len(original))]
    kinds[:3] = TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL
    for id in map(tokens.index, symbols):
        tokens[id], kinds[id] = tokens[id].replace("▁", " "), TokenType.USER_DEFINED
    return original, {
        f"{KEY}model": "llama",
        f"{KEY}pre": "default",
        f"{KEY}tokens": tokens,
        f"{KEY}token_type": list(map(int, kinds)),
        f"{KEY}scores": [original.get_score(id) for id in range(len(original))],
        f"{KEY}bos_token_id": 1,
        f"{KEY}eos_token_id": 2,
        f"{KEY}add_bos_token": None,
        f"{KEY}add_space_prefix": None if prefix else False,
    }


@pytest.mark.parametrize(("prefix", "symbols"), [(True, ()), (False, ("▁▁", "▁▁▁", "\n\n", "</div>"))])
def test_pieces_with_scores_give_sentencepieces_ids_and_text(load, prefix, symbols):
    original, keys = pieces(prefix, symbols)
    ours, lines = load(keys), varied_lines(["word"])
    ids = [ours.encode(line) for line in lines]
    assert ids == original.encode(lines, add_bos=True)
    assert list(map(ours.decode, ids)) == original.decode(ids)
    grammars = ours.for_grammars(len(original))
    assert grammars.decode_str(grammars.tokenize_str("a   é😀\n\n")) == "a   é😀\n\n"
    assert ours.encode(ours.render(QUESTION), templated=True).count(2) == tiny.TEMPLATE.count("</s>")


def test_which_text_gets_a_space_before_it(load):
    original, keys = pieces(prefix=True)
    spaced, bare = original.encode("a"), [original.piece_to_id("a")]
    assert load(keys).encode("a</s>a") == [1, *spaced, 2, *spaced]
    assert load(keys | {f"{KEY}metaspace.prepend_scheme": "first"}).encode("a</s>a") == [1, *spaced, 2, *bare]
    keys[f"{KEY}tokens"][2] = "[INST]"
    assert load(keys).encode("[INST] a") == [1, 2, *spaced]


def built(path, contents, keys):
    return build_tokenizer("model", Container(contents.edited(keys).write(path)).metadata).to_str()


def test_ollamas_gemma_3_puts_no_space_before_a_text(contents, tmp_path):
    keys = pieces(False, ())[1] | {"general.architecture": "gemma3"}
    silent = keys | {f"{KEY}add_space_prefix": None}
    assert built(tmp_path / "silent", contents, silent) == built(tmp_path / "stated", contents, keys)


@pytest.mark.parametrize(
    ("architecture", "stated", "meant"),
    [("gptoss", "default", "gpt-4o"), ("mistral3", "default", "tekken"), ("qwen2", None, "qwen2")],
)
def test_an_architecture_may_tell_the_pre_tokenizer(contents, tmp_path, architecture, stated, meant):
    unnamed = {"general.architecture": architecture, f"{KEY}pre": stated}
    assert built(tmp_path / "unnamed", contents, unnamed) == built(tmp_path / "named", contents, {f"{KEY}pre": meant})


def test_gemma_4_has_merges_over_pieces_and_always_a_start_token(load):
    tokens = ["<s>", "</s>", "<|channel>", "a", "▁", "\n", "▁a", "\n\n", "<0xC3>", "<0xA9>"]
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [3, 3, 4, 1, 1, 1, 1, 1, 6, 6], "bos_token_id": 0}
    keys |= {"eos_token_id": 1, "merges": ["\n \n", "▁ a"]}
    ours = load({KEY + key: value for key, value in keys.items()})
    assert (ids := ours.encode("a a\n\né<|channel>")) == [0, 3, 6, 7, 8, 9, 2]
    assert ours.decode(ids) == "a a\n\né"


@pytest.mark.parametrize(
    ("pre", "stated", "adds"), [("llama-bpe", None, True), ("llama-bpe", False, False), ("qwen2", None, False)]
)
def test_the_start_token_is_the_files_choice_or_else_the_familys(load, pre, stated, adds):
    ours = load({f"{KEY}pre": pre, f"{KEY}add_bos_token": stated})
    assert ours.encode("a") == [tiny.START] * adds + ours.encode("a", templated=True)


def test_control_tokens_are_hidden_and_escaped_and_user_defined_ones_are_words(load, trained):
    keys = keys_of(trained, "gpt-2") | {"tokenizer.chat_template": "{{ messages[0].content + eos_token }}"}
    keys[f"{KEY}tokens"].append("[PAD906]")
    keys[f"{KEY}token_type"].append(int(TokenType.UNUSED))
    ours = load(keys)
    assert ours.decode([*ours.encode("<|im_start|><think>«café»"), 906]) == "<think>«café»"
    ids = ours.encode(ours.render(QUESTION), templated=True)
    assert (ours.decode(ids), ids[-1]) == ("a</s>b", trained.token_to_id("</s>"))
    assert ours.for_grammars(907).decode_str([trained.token_to_id("«café»")]) == "«café»"


def test_everything_that_ends_a_turn(load, trained):
    def ends(keys, **source):
        ours = load(keys, **source)
        return set(map(ours.spelling, ours.end_tokens))

    keys = keys_of(trained, "gpt-2")
    assert ends(keys) == {"</s>", "<|im_end|>"}
    assert ends(keys | {f"{KEY}eot_token_id": trained.token_to_id("<s>")}) == {"</s>", "<|im_end|>", "<s>"}
    assert ends(keys, parameters={"stop": ["<|im_start|>"]}) == set(CONTROLS[1:])
    keys[f"{KEY}tokens"][-4] = "<|end|>"
    keys[f"{KEY}token_type"][-4] = int(TokenType.USER_DEFINED)  # as in older files
    assert "<|end|>" in ends(keys)
    keys[f"{KEY}tokens"][-3] = "<|return|>"
    assert "<|end|>" not in ends(keys)


def test_sampling_defaults_are_the_files_under_ollamas(load, caplog):
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.05}
    assert load(keys).sampling_defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    ours = load(keys | {"general.sampling.mirostat": 2}, parameters={"temperature": 0.2, "repeat_penalty": 1})
    assert ours.sampling_defaults == {"temperature": 0.2, "top_k": 20, "repetition_penalty": 1}
    assert "not applied: 'mirostat'" in caplog.text


def test_a_named_template_serves_tools(load):
    for_tools = "{{ tools[0].function.name }} <tool_call>{}</tool_call>"
    ours = load({"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": for_tools})
    assert ours.render(QUESTION) == "plain"
    assert ours.template.habits.lists_tools


def test_ollamas_system_message_gives_way_to_the_conversations(load):
    ours = load({"tokenizer.chat_template": "{% for turn in messages %}{{ turn.content }};{% endfor %}"}, system="Moo")
    question = {"role": "user", "content": "Hi"}
    assert ours.render(Dialogue.of([question])) == "Moo;Hi;"
    assert ours.render(Dialogue.of([{"role": "system", "content": "Baa"}, question])) == "Baa;Hi;"


def test_ollamas_template_serves_a_file_that_has_none(load):
    template = "{{ .System }}|Q: {{ .Prompt }} A:"
    keys = {"tokenizer.chat_template": None, KEY + "add_bos_token": True, KEY + "bos_token_id": 0}
    ours = load(keys, template=template, system="Moo")
    prompt = ours.render(Dialogue.of([{"role": "user", "content": "Hi"}]))
    assert ours.encode(prompt, templated=True) == ours.encode("Moo|Q: Hi A:")
    assert prompt.startswith(ours.spelling(0))
    assert load({"tokenizer.chat_template": "own"}, template=template).render(QUESTION) == "own"


@pytest.mark.parametrize("template", [None, "{{ .Prompt }}"])
def test_a_file_without_a_template_still_continues_text(load, template):
    ours = load({"tokenizer.chat_template": None}, template=template)
    assert ours.decode(ours.encode("text")) == "text"
    with pytest.raises(CheckpointError, match=r"no chat template.*--raw"):
        ours.render(QUESTION)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "the pre-tokenizer 'novel'"),
        ({"pre": None}, "does not name its pre-tokenizer"),
        ({"model": "bert"}, "of the kind 'bert'"),
        ({"tokens": None}, "lacks the key tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "an item for each token"),
        ({"merges": ["a b"]}, "the merge 'a b'"),
        ({"tokens": ["a", "a"], "token_type": None}, "the token 'a' twice"),
        ({"tokens": ["a", "aa"], "token_type": None}, "lacks the key tokenizer.ggml.merges"),
        ({"tokens": ["a", "ab"], "token_type": None, "merges": ["a b"]}, "does not load"),
        ({"normalizer.lowercase": True}, "lowercase"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_by_name(load, keys, cause):
    with pytest.raises(CheckpointError, match=cause):
        load({KEY + key: value for key, value in keys.items()})


def test_a_tokenizer_is_built_once_for_each_content(contents, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    builds, build = [], vocabulary_cache.build_tokenizer
    monkeypatch.setattr(vocabulary_cache, "build_tokenizer", lambda *given: builds.append(1) or build(*given))

    def ids():
        return ids_of(Tokenizer(Checkpoint(path)), LINES[:50])

    path = contents.edited(keys_of(trained, "qwen2")).write(tmp_path / "model.gguf")
    first = ids()
    assert (ids(), len(builds)) == (first, 1)
    next(tmp_path.glob("cache/*/*/tokenizer.json")).write_text("{")
    assert (ids(), len(builds)) == (first, 2)
    contents.edited(keys_of(trained, "gpt-2")).write(path)
    assert ids() != first
