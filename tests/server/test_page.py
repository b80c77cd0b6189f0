import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import ask, chromium, unlocked_page
from tests.support.servers import wait_until

REPLY = "Roses are <b>red</b><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser, reciter):
    context, faults = browser.new_context(), []
    context.on("weberror", lambda error: faults.append(error))
    context.on("request", lambda request: request.url.startswith(reciter.url) or faults.append(request.url))
    page = unlocked_page(context, reciter)
    yield page
    context.close()
    assert not faults


def test_a_reply_shows_what_was_drafted_and_all_text_stays_text(page):
    ask(page, "<script>alert(1)</script>")
    expect(page.locator(".figures")).to_have_text(re.compile(r"^5 tokens.* accept length 4\.00$"))
    expect(page.locator(".lane .own")).to_have_text("Roses ")
    expect(page.locator(".lane .accepted")).to_have_text(REPLY.removeprefix("Roses "))
    expect(page.locator(".question")).to_have_text("<script>alert(1)</script>")
    expect(page.get_by_role("status")).to_contain_text("<i>m</i>")
    assert page.locator("body").locator("script, img, b, i").count() == 0


def test_the_race_runs_both_ways_and_the_next_turn_has_the_history(page):
    page.get_by_role("switch").check()
    ask(page, "one")
    expect(page.locator(".verdict")).to_contain_text("The same tokens")
    expect(page.locator(".plain .figures")).to_contain_text("accept length 1.00")
    expect(page.locator(".plain .accepted")).to_have_count(0)
    with page.expect_request("**/chat/completions") as sent:
        ask(page, "two")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["one", REPLY, "two"]
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".lane")).to_have_count(0)


def test_stop_frees_the_request_and_rejected_tokens_can_be_shown(page, reciter):
    endless = {"chat_template_kwargs": {"cue": "<3>"}, "max_tokens": 30000, "guided_regex": "(abcdefabx)*y"}
    endless["logit_bias"] = {str(reciter.http.post("/tokenize", json={"prompt": "y"}).json()["tokens"][0]): -100}
    page.route("**/chat/completions", lambda route: route.continue_(post_data=route.request.post_data_json | endless))
    ask(page, "go on")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: reciter.metric("num_requests_running") == 0, seconds=5)
    expect(page.locator(".lane .rejected").first).to_be_hidden()
    page.get_by_label("Show rejected").check()
    expect(page.locator(".lane .rejected").first).to_be_visible()


def test_a_refusal_is_shown_and_the_question_is_given_back(page):
    ask(page, "x" * 33000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    assert len(page.get_by_label("Message").input_value()) == 33000
