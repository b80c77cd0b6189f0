import itertools

import pytest

from foredraft.core.errors import PromptError
from foredraft.prompts.rows import PromptFiles
from foredraft.prompts.template import Template


def read(path, content, template):
    path.write_text(content, encoding="utf-8")
    files = PromptFiles([path], template=Template(template))
    return [None if row.fault else files.prompt(row).raw_text for row in files.rows()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Report\n\nid;Text\n1;a\N{NO-BREAK SPACE}b\n"),
        ("a.txt", "stars\ttext\n1\ta b\n"),
        ("a.txt", "a b\n"),
        ("a.jsonl", '{"text": "a b", "data": [1, 2], "temperature": "hot"}'),
    ],
)
def test_a_template_is_filled_from_any_format(tmp_path, name, content):
    assert read(tmp_path / name, content, "Rate {text}") == ["Rate a b"]


@pytest.mark.parametrize("bad", ['{"a": 1', '{"a": "x', '{"a": [', '"a": 1', "oops"])
def test_a_bad_line_takes_no_other_with_it(tmp_path, bad):
    assert read(tmp_path / "a.jsonl", f'{{"a": 1}}\n{bad}\n\n{{"a": 2}}\n{bad}', "{a}") == ["1", None, "2", None]


@pytest.mark.parametrize("place", range(3))
def test_cut_lines_in_a_row_fail_alone(tmp_path, place):
    whole = '{"a": "x", "b": {"c": 1}}'
    cuts = ["{", '{"a', '{"a":', '{"a": "x",', '{"a": "x", "b": {', whole[:-1]]
    for first, second in itertools.product(cuts, repeat=2):
        lines, expected = [whole, whole], ["x", "x"]
        lines[place:place], expected[place:place] = [first, second], [None, None]
        assert read(tmp_path / "a.jsonl", "\n".join(lines), "{a}") == expected, lines


@pytest.mark.parametrize("count", [1, 40])
def test_a_record_that_spans_lines_is_not_taken_for_a_cut_one(tmp_path, count):
    items = ",\n\n".join(['{"a": 0}'] * count)
    assert read(tmp_path / "a.jsonl", f'{{"a": 1}}\n{{"a": 2, "b": [\n{items}\n]}}\n', "{a}") == ["1", "2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,a\n1,2\n", "more than one column"), ("b,c\n1,2\n", 'needs "a"'), ('a,b\n"1,2\n3,4\n', "quotes do not match")],
)
def test_a_table_in_doubt_is_refused(tmp_path, content, message):
    with pytest.raises(PromptError, match=message):
        read(tmp_path / "a.csv", content, "{a}")
