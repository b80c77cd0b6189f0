"""The page's Markdown renderer alone, in a browser. `test_page.py` has it within the page."""

import json
import random
import re

import pytest

from tests.support.browser import chromium

pytestmark = pytest.mark.slow

RENDER = """async (cases) => {
    const { Markdown } = await import("./markdown/blocks.js");
    return JSON.parse(cases).map((pieces) => {
        const root = document.createElement("div"), view = new Markdown(root);
        for (const [kind, text] of pieces) view.write(kind, text);
        view.end();
        return root.innerHTML.replaceAll(' class=""', "");
    });
}"""
# Work is the characters that patterns are given, and the nodes that are added or moved.
MEASURE = """async ([unit, count]) => {
    const { Markdown } = await import("./markdown/blocks.js");
    const root = document.createElement("div"), view = new Markdown(root);
    const { exec } = RegExp.prototype, { append } = Element.prototype;
    let work = 0;
    RegExp.prototype.exec = function (text) { work += text.length; return exec.call(this, text); };
    Element.prototype.append = function (node) { work += 1000; append.call(this, node); };
    for (let number = 0; number < count; number++) view.write(number % 2 ? "own" : "accepted", unit);
    view.end();
    RegExp.prototype.exec = exec;
    Element.prototype.append = append;
    return { work, isDeep: root.querySelector("* ".repeat(30)) !== null };
}"""
LINK = '<a href="https://a.example/x_(y)" title="https://a.example/x_(y)" target="_blank" rel="noopener noreferrer">'
RENDERED = {
    "# A\nb\nc\n\n---\nd": "<h3>A\n</h3><p>b\nc\n</p><hr><p>d</p>",
    "**a *b*** _c_ ~~d~~ `*e*` ``f`g``": (
        "<p><strong>a <em>b</em></strong> <em>c</em> <s>d</s> <code>*e*</code> <code>f`g</code></p>"
    ),
    "[*a*](https://a.example/x_(y)). \\*b\\*": f"<p>{LINK}<em>a</em></a>. *b*</p>",
    "3. a\n  - b\n\n4. c\n   ```py\n   # *d*\n\n    e\n   ```\n> f": (
        '<ol><li value="3"><p>a\n</p><ul><li><p>b\n</p></li></ul></li><li value="4"><p>c\n</p>'
        '<pre data-language="py"><code># *d*\n\n e\n</code></pre></li></ol><blockquote><p>f</p></blockquote>'
    ),
    "````\n```\n````\na": '<pre data-language=""><code>```\n</code></pre><p>a</p>',
    "|a|b|\n|-|-:|\n|`|`|c|d|e\nf": (
        '<div class="table"><table><tr><th>a</th><th class="right">b</th></tr>'
        '<tr><td><code>|</code></td><td class="right">c</td><td>d|e\n</td></tr></table></div><p>f</p>'
    ),
}
UNCHANGED = [
    "2*3*4 and 2 * 3 * 4, a_b_c, __init__, **open, \\(x\\), `open",
    "|x| is no table\n|y|",
    "[a](javascript:alert(1)) [b](data:text/html,x) [c](/metrics) [d](//a.example) ![e](https://a.example/e.png)",
]


@pytest.fixture(scope="module")
def page(reciter):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(reciter.url)
        yield page


def rendered(page, cases):
    return page.evaluate(RENDER, json.dumps(cases))  # Playwright is slow to pass many small values


def unmarked(html):
    return re.sub(r"<del.*?</del>|</?span.*?>", "", html)


def test_markdown_renders_whole_and_by_the_character_and_what_is_none_stays_as_written(page):
    expected = RENDERED | {text: f"<p>{text}</p>" for text in UNCHANGED}
    for cut in (lambda text: [text], list):
        shown = rendered(page, [[["own", piece] for piece in cut(text)] for text in expected])
        assert dict(zip(expected, map(unmarked, shown), strict=True)) == expected


def test_any_cut_gives_the_same_page_and_every_letter_keeps_its_mark(page):
    words = [*"*_`|[]\n\n \\!#>-", "**", "```\n", "- ", "1. ", "](http://)", "\n|-|-|\n", "\n|", "\r\n", *"AAOO"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(words, k=30)) for _ in range(300)]
    marked = [
        [piece for letter in text for piece in (["accepted" if letter == "A" else "own", letter], ["rejected", "R"])]
        for text in texts
    ]
    wholes = rendered(page, [[["own", text]] for text in texts])
    for text, whole, cut in zip(texts, wholes, rendered(page, marked), strict=True):
        assert unmarked(cut) == unmarked(whole), text
        assert cut.count('<del class="rejected">R</del>') == len(text), text
        shown = re.sub(r'data-language="[^"]*"', "", cut)
        assert (cut.count("A"), cut.count("O")) == (text.count("A"), text.count("O")), text
        assert shown.count("A") == shown.count('<span class="accepted">A</span>'), text


def test_hostile_markdown_costs_work_in_proportion_to_its_length_and_nests_only_so_deep(page):
    for unit in ("word ", "****", "*a **b ", "[a](", "> > ", "- - a\n  ", "````", "|a|-", "    ", "[*a*](http://a)"):
        short, long = (page.evaluate(MEASURE, [unit, count]) for count in (500, 2000))
        assert long["work"] < 5 * short["work"], unit
        assert not long["isDeep"], unit
