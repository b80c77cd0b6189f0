"""Folders that a release wrote still open, and mean what they meant. tests/data/released/README.md describes them."""

import json
import shutil
from pathlib import Path

import pytest

from foredraft import LLM
from foredraft.adapt.descent.recipe import Recipe
from foredraft.core.config import EngineConfig
from foredraft.engine.loading import load
from foredraft.train.folder import RUN_FORMAT_VERSION, beside
from foredraft.train.old_prompts import pool_for_run
from tests.support.engines import complete, greedy
from tests.support.training import counted_time, train

__all__ = ["counted_time"]

RELEASED = Path(__file__).parent / "data" / "released"
TARGET = RELEASED / "target"


def named(pattern):
    return pytest.mark.parametrize("folder", sorted(RELEASED.glob(pattern)), ids=lambda folder: folder.name)


def read(path):
    return json.loads(path.read_text())


def proposals(drafter, prompt, num_tokens, draft_tokens):
    """The greedy reply, and every draft on the way."""
    loaded = load(EngineConfig(model=TARGET, drafter=drafter, draft_tokens=draft_tokens, draft_weights="fp32"))
    drafts, propose = [], loaded.drafters[0].propose

    def recording(*arguments):
        (draft,) = propose(*arguments)
        drafts.append(list(draft.tokens))
        return [draft]

    loaded.drafters[0].propose = recording
    (completion,) = complete(loaded.engine(), [prompt], greedy(num_tokens, ignore_eos=True))
    return completion.token_ids, drafts


def test_no_fixture_is_missing():
    assert len(list(RELEASED.glob("drafters/*/model.safetensors"))) >= 5
    versions = {read(path)["format_version"] for path in RELEASED.glob("runs/**/run.json")}
    assert versions == set(range(2, RUN_FORMAT_VERSION + 1))


@named("drafters/*")
def test_a_drafter_proposes_what_it_did(folder):
    recorded = read(folder / "proposals.json")
    reply, drafts = proposals(folder, recorded["prompt"], len(recorded["reply"]), recorded["draft_tokens"])
    assert (reply, drafts[: len(recorded["drafts"])]) == (recorded["reply"], recorded["drafts"])
    assert LLM(TARGET, drafter=folder).generate([recorded["prompt"]], greedy(len(reply)))[0].token_ids == reply


@named("runs/*")
def test_an_interrupted_run_resumes_to_its_end(folder, tmp_path, counted_time):
    stopped, activities, out = read(folder / "stopped.json"), [], tmp_path / "out"
    shutil.copytree(folder, tmp_path if (folder / "out").exists() else out, dirs_exist_ok=True)
    (record,) = tmp_path.rglob("run.json")
    shards = {path.name: path.read_bytes() for path in record.parent.glob("*-*.safetensors")}
    record.write_text(json.dumps(read(record) | {"model": str(TARGET.resolve())}))
    options = {"pool": pool_for_run([RELEASED / "prompts.txt"], read(record)), "recipe": Recipe()}
    train(TARGET, out, stopped["seconds"], lambda share, activity: activities.append(activity), **options)
    assert activities[0].startswith(f"Learning: step {stopped['steps'] + 1},")
    assert read(out / "config.json")["foredraft"]["training"]["replies"] == stopped["replies"]
    assert {path.name: path.read_bytes() for path in beside(out).glob("*-*.safetensors")} == shards
    assert list(out.rglob("*.safetensors")) == [out / "model.safetensors"]
    completion = LLM(TARGET, drafter=out, draft_tokens=3).chat(
        [{"role": "user", "content": stopped["prompt"]}], greedy(16)
    )
    assert completion.accept_length > 2  # which the few steps after the interruption cannot have taught
