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


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,a\n1,2\n", "more than one column"), ("b,c\n1,2\n", 'needs "a"'), ('a,b\n"1,2\n3,4\n', "quotes do not match")],
)
def test_a_table_in_doubt_is_refused(tmp_path, content, message):
    with pytest.raises(PromptError, match=message):
        read(tmp_path / "a.csv", content, "{a}")
