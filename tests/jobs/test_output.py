import random
import sqlite3
from contextlib import closing, suppress

import pytest

from foredraft.core.errors import JobError
from foredraft.jobs.output import Output, Result, claimed

JOB = {"the prompts": "a"}
RESULTS = [Result(place, b"record %d\n" % place, place == 3) for place in range(8)]
WHOLE = b"".join(result.content for result in RESULTS)


class KilledError(Exception):
    pass


def write(path, results, job=JOB):
    with claimed(path) as output:
        output.begin(job)
        for result in results:
            if not output.has(result.place):
                output.add([result])
        return output.num_done, output.num_failed


@pytest.mark.parametrize("seed", range(5))
def test_a_write_that_is_cut_anywhere_is_completed(tmp_path, monkeypatch, seed):
    path, generator = tmp_path / "out", random.Random(seed)

    def tear(output):
        if counted := output._state.size:
            output._file.truncate(generator.randint(min(kept, counted), counted))
            raise KilledError
        store(output)

    store = Output._store_state
    write(path, RESULTS[:1])
    kept = len(RESULTS[0].content)
    with monkeypatch.context() as patch, suppress(KilledError):
        patch.setattr(Output, "_store_state", tear)
        write(path, generator.sample(RESULTS, len(RESULTS)))
    assert write(path, []) > (1, 0)
    assert write(path, RESULTS) == (8, 1)
    assert path.read_bytes() == WHOLE


def test_a_result_behind_an_unfinished_one_is_kept(tmp_path):
    write(path := tmp_path / "out", RESULTS[1:])
    assert write(path, RESULTS[:1]) == (8, 1)
    assert path.read_bytes() == WHOLE


@pytest.mark.parametrize("content", [WHOLE[:-1], WHOLE + b"x", WHOLE.upper()])
def test_an_edited_output_is_left_alone(tmp_path, content):
    write(path := tmp_path / "out", RESULTS)
    path.write_bytes(content)
    with pytest.raises(JobError, match="was changed"):
        write(path, RESULTS)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", [None, b"", RESULTS[0].content + b"note\n"])
def test_an_output_that_changes_under_a_run_stops_it(tmp_path, content):
    path = tmp_path / "out"
    with claimed(path) as output:
        output.begin(JOB)
        output.add(RESULTS[:1])
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content)
        with pytest.raises(JobError, match="while the job ran"):
            output.add(RESULTS[1:])
    path.write_bytes(RESULTS[0].content)
    assert write(path, []) == (8, 1)
    assert path.read_bytes() == WHOLE


def test_a_removed_output_starts_again(tmp_path):
    write(path := tmp_path / "out", [RESULTS[0], RESULTS[5]])
    path.unlink()
    assert write(path, RESULTS[:2], {"the prompts": "b"}) == (2, 0)


def test_two_runs_cannot_share_an_output(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with claimed(tmp_path / "out"), pytest.raises(JobError, match="another run"):
        write(tmp_path / "link", RESULTS)


@pytest.mark.parametrize(("pragma", "message"), [("user_version", "version 2"), ("application_id", "another program")])
def test_an_unknown_ledger_is_refused(tmp_path, pragma, message):
    write(tmp_path / "out", RESULTS)
    with closing(sqlite3.connect(tmp_path / "out.job")) as ledger:
        ledger.execute(f"PRAGMA {pragma} = 2")
    with pytest.raises(JobError, match=message):
        write(tmp_path / "out", RESULTS)
