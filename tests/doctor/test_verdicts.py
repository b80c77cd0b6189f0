"""A drafter that knows little of some text is told from a faulty one, and from one for another model."""

import json

import pytest

from foredraft.engine.health import DraftHealth
from tests.support import counting

# The built-in prompts end in "." or "?", so their replies count down from 13 or 30, and on from 255.
OWN_TEXT = range(32, 94)
OWN_TEXT_AND_A_LITTLE = [*OWN_TEXT, 3, 20, 250]


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return counting.save_target(tmp_path_factory.mktemp("counter"))


@pytest.fixture
def doctor(foredraft, counter, monkeypatch):
    monkeypatch.setattr("foredraft.doctor.examination._REPLY_TOKENS", 24)
    monkeypatch.setattr("foredraft.doctor.suspects._USUAL_ROPE_BASES", ())

    def examine(drafter, *flags, model=counter):
        status, out, _ = foredraft("doctor", "--model", model, "--drafter", drafter, "--json", *flags)
        diagnosis = json.loads(out)
        assert status == (not diagnosis["healthy"])
        return diagnosis

    return examine


def prompts_ending_in(endings, folder):
    (folder / "prompts.txt").write_text("".join(f"Count from {ending}\n" for ending in endings))
    return "--prompts", folder / "prompts.txt"


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.slow
def test_a_narrow_drafter_is_healthy_and_is_judged_on_the_users_text(doctor, counter, tmp_path, recorded):
    known, keys = (OWN_TEXT, counting.trained_for(counter)) if recorded else (OWN_TEXT_AND_A_LITTLE, {})
    drafter = counting.save_drafter(tmp_path / "drafter", 2, known, **keys)
    built_in = doctor(drafter)
    assert (built_in["healthy"], built_in["narrow"]) == (True, True)
    assert built_in["accept_length"] < 1.1
    own = doctor(drafter, *prompts_ending_in("wxyz", tmp_path))
    assert (own["healthy"], own["narrow"], own["num_prompts"]) == (True, False, 4)
    assert own["accept_length"] > 1.9
    assert "knows other text" in doctor(drafter, *prompts_ending_in("*+,-", tmp_path))["fault"]


def test_the_verdict_says_narrow_and_what_to_do(foredraft, doctor, counter, tmp_path):
    record = {"target_folder": counter.name, "training": {"held_out_accept_length": 3.7}}
    status, out, _ = foredraft(
        "doctor", counter, "--drafter", counting.save_drafter(tmp_path, 2, OWN_TEXT, foredraft=record)
    )
    assert status == 0
    assert all(text in out for text in (f"model: {counter}", "Healthy, and narrow", "3.70", "--prompts FILE"))


def test_a_setting_that_helps_a_narrow_drafter_a_little_on_strange_text_is_no_fault(doctor, counter, tmp_path):
    keys = counting.trained_for(counter)
    slight, gross = (
        doctor(counting.save_drafter(tmp_path, 3, known, **keys)) for known in (OWN_TEXT_AND_A_LITTLE, counting.BYTES)
    )
    assert slight["narrow"]
    assert max(trial["gain"] for trial in slight["trials"]) > 0.03
    assert gross["fault"].startswith("wrong taps")


def test_a_record_excuses_a_drafter_only_on_its_own_model_and_if_it_learned(doctor, counter, tiny_llama, tmp_path):
    drafter = counting.save_drafter(tmp_path, 2, **counting.trained_for(counter))
    assert f"pass --model {counter}" in doctor(drafter, model=tiny_llama)["fault"]
    drafter = counting.save_drafter(tmp_path, 2, OWN_TEXT, **counting.trained_for(counter, held_out=1.02))
    assert "more --minutes" in doctor(drafter)["fault"]


def test_the_named_fix_for_taps_mends_a_list_that_may_count_either_way(doctor, tmp_path):
    ids = {"eagle_aux_hidden_state_layer_ids": [1, 1, 0]}
    assert "set target_layer_ids to [2, 2, 1]" in doctor(counting.save_drafter(tmp_path, 3, **ids))["fault"]
    mended = doctor(counting.save_drafter(tmp_path, 3, **ids, target_layer_ids=[2, 2, 1]))
    assert (mended["healthy"], mended["taps"]) == (True, [3, 3, 2])


@pytest.mark.parametrize("flags", [("--reasoning", "off"), ("--chat-template-kwargs", '{"ending": "z"}')])
@pytest.mark.slow
def test_the_templates_variables_reach_built_in_prompts_and_the_users(doctor, tmp_path, flags):
    drafter, prompts = counting.save_drafter(tmp_path / "drafter", 2, OWN_TEXT), prompts_ending_in("..??", tmp_path)
    assert doctor(drafter, *flags)["accept_length"] > 1.9
    assert doctor(drafter, *flags, *prompts)["accept_length"] > 1.9
    assert doctor(drafter, *flags, *prompts, "--raw")["accept_length"] == 1


def test_few_prompts_are_measured_and_said_to_be_few(foredraft, doctor, counter, tmp_path):
    drafter, prompts = counting.save_drafter(tmp_path / "drafter", 2), prompts_ending_in("z" * 40, tmp_path)
    assert doctor(drafter, *prompts)["num_prompts"] == 16
    status, out, _ = foredraft("doctor", counter, "--drafter", drafter, *prompts, "--limit", 1)
    assert (status, "so few prompts" in out) == (0, True)


def test_a_bad_file_of_prompts_is_a_users_mistake(foredraft, counter, tmp_path):
    path = tmp_path / "prompts.jsonl"
    for record, named in (({"prompt": "a" * 300}, "too long"), ({"prompt": "a", "temperature": 1}, "temperature")):
        path.write_text(json.dumps(record))
        status, _, err = foredraft("doctor", counter, "--drafter", "ngram", "--prompts", path)
        assert (status, "line 1" in err, named in err) == (2, True, True)
    assert "add --prompts" in foredraft("doctor", counter, "--raw").err


def test_the_running_check_blames_the_text_so_far_and_not_the_drafter(caplog):
    health = DraftHealth()
    for _ in range(200):
        health.record(1, temperature=0)
    (warning,) = caplog.messages
    assert "gains nothing on the text so far" in warning
