import base64
import json
import re
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import Relay, ask, chromium, unlock
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow
expect.set_options(timeout=20_000)

REPLY = "Roses are <b>red</b><img src=x onerror=alert(1)>"
CHAT = "**/chat/completions"
CAT = Path(__file__).parents[1] / "data/pictures/cat.jpg"
LONG_NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def server(reciter):
    with closing(Relay(reciter)) as relay:
        yield relay


@pytest.fixture(scope="module")
def tab(browser):
    """Shared, because opening one costs more than most of these tests."""
    return browser.new_context().new_page()


@pytest.fixture
def locked_page(tab, server):
    with watched(tab, server):
        tab.goto(server.url)
        yield tab
    server.come_back()
    tab.unroute_all(behavior="ignoreErrors")
    tab.goto(f"{server.url}/health")
    tab.evaluate("sessionStorage.clear()")


@pytest.fixture
def page(locked_page, server):
    unlock(locked_page, server)
    return locked_page


@pytest.fixture
def phone(browser, server):
    with browser.new_context(viewport={"width": 320, "height": 568}, has_touch=True) as context:
        page = context.new_page()
        with watched(page, server):
            page.goto(server.url)
            unlock(page, server)
            yield page


@contextmanager
def watched(page, server):
    """No script may fail, and nothing may be asked of another host."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "request": lambda request: request.url.startswith(server.url) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    yield
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not faults


@pytest.fixture(scope="module")
def endless(reciter):
    """Fields for a reply that goes on until it is stopped, with drafts that are accepted and drafts that are not."""
    ending = reciter.http.post("/tokenize", json={"prompt": "y"}).json()["tokens"][0]
    fields = {"chat_template_kwargs": {"cue": "<3>"}, "max_tokens": 30000, "guided_regex": "(abcdefabx)*y"}
    return fields | {"logit_bias": {str(ending): -100}}


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def add_to_next_request(page, fields):
    page.route(CHAT, lambda route: route.continue_(post_data=route.request.post_data_json | fields), times=1)


def change_card(page, reciter, **fields):
    """As a restart with other flags would."""
    card = reciter.http.get("/v1/models").json()["data"][0] | fields
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [card]}))
    # A request that leaves just after a route is set can miss it. Without the key, only the route answers 200.
    wait_until(lambda: page.evaluate("async () => (await fetch('v1/models')).ok"))


def sent_requests(page):
    bodies = []
    page.on("request", lambda request: request.method == "POST" and bodies.append(request.post_data_json))
    return bodies


def contents(body):
    return [message["content"] for message in body["messages"]]


def wait_for_turn(page, number=1):
    expect(page.locator(".question")).to_have_count(number)
    expect(button(page, "Stop")).to_be_hidden()


def wait_for_tokens(page):
    expect(page.locator(".figures").first).to_contain_text("tokens/s")


def stream(*events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return {"body": body, "content_type": "text/event-stream"}


def step(token=1, num_drafted=0, finish_reason=None):
    draft = {"num_drafted": num_drafted, "accepted_text": "", "rejected_text": "", "own_text": "word "}
    choice = {"delta": {"content": "word "}, "token_ids": [token], "draft": draft, "finish_reason": finish_reason}
    return {"choices": [choice]}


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
    with page.expect_request(CHAT) as sent:
        ask(page, "two")
    assert contents(sent.value.post_data_json) == ["one", REPLY, "two"]
    assert sent.value.headers["x-foredraft-page"] == "1"
    page.get_by_role("button", name="New chat").click()
    expect(page.locator(".lane")).to_have_count(0)


def test_stop_frees_the_request_and_rejected_tokens_can_be_shown(page, reciter, endless):
    add_to_next_request(page, endless)
    ask(page, "go on")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: reciter.metric("num_requests_running") == 0, seconds=5)
    expect(page.locator(".figures")).to_contain_text("stopped")
    expect(page.locator(".lane .rejected").first).to_be_hidden()
    page.get_by_label("Show rejected").check()
    expect(page.locator(".lane .rejected").first).to_be_visible()


def test_a_refusal_is_shown_and_the_question_is_given_back(page):
    ask(page, "x" * 33000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    assert len(page.get_by_label("Message").input_value()) == 33000
    expect(button(page, "Start a new chat")).to_have_count(0)  # it would not help


def test_a_wrong_key_is_refused_beside_its_field_and_spaces_around_the_right_one_are_dropped(locked_page, server):
    page = locked_page
    field, refusal = page.get_by_label("API key"), page.locator("#unlock").get_by_role("alert")
    for key, words in (("wrong", r"refused this key\.$"), ("en\N{EN DASH}dash", "refused this key.*outside ASCII")):
        field.fill(key)
        expect(refusal).to_be_hidden()
        with page.expect_request(lambda request: "authorization" in request.headers):
            button(page, "Unlock").click()
        expect(refusal).to_have_text(re.compile(words))
        expect(field).to_be_focused()
    field.fill(f"  {server.api_key}\N{NO-BREAK SPACE}")
    button(page, "Unlock").click()
    expect(field).to_be_hidden()
    expect(page.get_by_label("Message")).to_be_focused()


def test_a_double_click_sends_once_or_stops_once_and_the_focus_stays_in_the_box(page, endless):
    sent, box = sent_requests(page), page.get_by_label("Message")
    add_to_next_request(page, endless)
    box.fill("one")
    button(page, "Send").dblclick(delay=50)
    expect(page.locator(".figures")).to_have_text(re.compile(r"^\d{2,} tokens"))
    expect(box).to_be_focused()
    page.keyboard.type("two")
    button(page, "Stop").dblclick(delay=50)
    expect(page.locator(".figures")).to_contain_text("stopped")
    expect(box).to_have_value("two")
    expect(box).to_be_focused()
    assert [contents(body) for body in sent] == [["one"]]


def test_the_layout_holds_at_every_width(page, reciter):
    change_card(page, reciter, id=LONG_NAME)
    page.reload()
    page.get_by_text(LONG_NAME).wait_for()
    measure = """() => ({
        status: document.querySelector("#status").offsetWidth,
        conversation: document.querySelector("main").offsetHeight,
        box: document.querySelector("#message").offsetWidth,
        overflow: document.documentElement.scrollWidth - innerWidth,
    })"""
    windows = [(568, 320, 120), *((width, 568, 284) for width in range(320, 900, 32)), (1280, 720, 500)]
    for width, height, least in windows:
        page.set_viewport_size({"width": width, "height": height})
        sizes = page.evaluate(measure)
        assert min(sizes["status"], sizes["box"]) >= 170, (width, sizes)
        assert sizes["conversation"] >= least, (width, sizes)
        assert sizes["overflow"] <= 0, (width, sizes)


def test_on_a_phone_controls_fit_a_finger_and_a_lane_keeps_its_name_in_view(phone):
    page = phone
    page.route(CHAT, lambda route: route.fulfill(**stream(*[step()] * 199, step(finish_reason="stop"))))
    page.get_by_label("Message").fill("go on")
    button(page, "Send").tap()
    expect(page.locator(".figures")).to_contain_text("200 tokens")
    expect(page.locator(".lane .text .own").first).not_to_be_in_viewport()
    expect(page.get_by_role("heading", name="Drafted")).to_be_in_viewport(ratio=0.9)
    expect(page.get_by_label("Message")).to_be_focused()
    controls = page.locator("#ask").locator("button, label, input[type=number]").filter(visible=True)
    assert min(controls.evaluate_all("all => all.map(control => control.offsetHeight)")) >= 44
    expect(button(page, "New chat")).to_be_in_viewport(ratio=0.9)
    page.set_viewport_size({"width": 320, "height": 380})  # as its keyboard opens
    expect(page.locator(".lane .text .own").last).to_be_in_viewport()


def test_the_header_follows_the_key_a_death_and_a_restart(locked_page, server, reciter):
    page = locked_page
    status = page.get_by_role("status")
    ask(page, "one")
    expect(page.get_by_label("Message")).to_have_value("one")
    page.get_by_label("API key").fill(server.api_key)
    button(page, "Send").click()
    expect(status).to_contain_text("<i>m</i>")
    expect(page.locator(".question")).to_have_text(["one"])
    expect(page.locator(".text")).to_have_text(REPLY)
    server.die()
    expect(status).to_contain_text("does not answer")
    change_card(page, reciter, drafter="another")
    expect(status).to_have_text("<i>m</i> · drafter: another")


def test_a_death_in_mid_reply_is_explained_and_the_question_can_be_tried_again(page, server, endless):
    sent, alert = sent_requests(page), page.get_by_role("alert")
    add_to_next_request(page, endless)
    ask(page, "one")
    wait_for_tokens(page)
    server.die()
    expect(alert).to_have_text(re.compile("connection to the server was lost.*foredraft serve"))
    expect(page.locator(".figures")).to_contain_text("interrupted")
    button(page, "Try again").click()
    expect(page.get_by_label("Message")).to_have_value("one")
    expect(alert).to_contain_text("connection to the server was lost")
    server.come_back()
    button(page, "Try again").click()
    expect(page.locator(".text")).to_have_text([REPLY])
    expect(page.get_by_label("Message")).to_have_value("")
    assert [contents(body) for body in sent] == [["one"]] * 3


def test_a_failure_of_the_engine_or_a_proxy_is_a_sentence_with_a_remedy(page):
    died = {"error": {"message": "the <b>engine's</b> process has died", "type": "server_error"}}
    page.route(CHAT, lambda route: route.fulfill(**stream(step(), died)))
    ask(page, "one")
    expect(page.get_by_role("alert")).to_contain_text("The <b>engine's</b> process has died. Try again")
    page.route(CHAT, lambda route: route.fulfill(status=502, body="<html>"))
    button(page, "Try again").click()
    expect(page.get_by_role("alert")).to_contain_text("The server answered with status 502. Try again")


def test_a_full_context_offers_a_new_chat_that_keeps_the_message(page):
    sent = sent_requests(page)
    long_step = step(finish_reason="stop")
    long_step["choices"][0]["delta"]["content"] = "x" * 33000
    page.route(CHAT, lambda route: route.fulfill(**stream(long_step)), times=1)
    ask(page, "one")
    wait_for_turn(page)
    ask(page, "a")
    expect(page.get_by_role("alert")).to_contain_text("no room for your message in the model's context of 32768")
    button(page, "Start a new chat").click()
    page.keyboard.press("Enter")
    expect(page.locator(".text")).to_have_text([REPLY])
    assert contents(sent[-1]) == ["a"]


def test_a_reply_that_the_context_cuts_off_offers_a_new_chat_and_one_at_max_tokens_does_not(page):
    page.route(CHAT, lambda route: route.fulfill(**stream(step(), step(finish_reason="length"))))
    for number, (max_tokens, num_offers) in enumerate((("2", 0), ("3", 1)), 1):
        page.get_by_label("Max tokens").fill(max_tokens)
        ask(page, "one")
        wait_for_turn(page, number)
        expect(button(page, "Start a new chat")).to_have_count(num_offers)


def test_a_stopped_race_has_no_result(page, endless):
    add_to_next_request(page, endless)
    page.get_by_role("switch").check()
    ask(page, "one")
    wait_for_tokens(page)
    button(page, "Stop").click()
    expect(page.locator(".figures")).to_have_text([re.compile("stopped$"), "not run"])
    expect(page.locator(".verdict")).to_contain_text("The race was stopped")


def test_a_server_without_a_drafter_has_no_race(page, reciter):
    sent = sent_requests(page)
    page.get_by_role("switch").check()
    page.get_by_label("Message").fill("one")
    change_card(page, reciter, drafter=None)
    page.keyboard.press("Enter")
    wait_for_turn(page)
    expect(page.locator(".lane h2")).to_have_text(["Plain"])
    expect(page.get_by_role("switch")).to_be_disabled()
    expect(page.get_by_text("needs a drafter")).to_be_visible()
    expect(page.get_by_label("Show rejected")).to_be_hidden()
    assert len(sent) == 1


def test_only_a_race_that_drafting_won_is_green(page):
    page.evaluate("() => { let now = 0; performance.now = () => now += window.msPerStep }")
    page.get_by_role("switch").check()
    races = [  # the drafted lane's milliseconds for a step, where plain takes 78; its token; the size of its draft
        (100, 1, 3, "The same tokens, but drafting was slower: 0.78 times the speed.", False),
        (78, 1, 3, "The same tokens, at 1.00 times the speed.", False),
        (52, 1, 3, "The same tokens, at 1.50 times the speed.", True),
        (52, 2, 3, "Other tokens, at 1.50 times the speed.", True),
        (52, 1, 0, "The same tokens. Nothing was drafted, so both ran plainly.", False),
        (1, 1, 3, "The same tokens, in a reply too short to time.", False),
    ]
    lanes = iter([lane for race in races for lane in (race[:3], (78, 1, 0))])

    def answer(route):
        ms_per_step, token, num_drafted = next(lanes)
        page.evaluate("ms => { window.msPerStep = ms }", ms_per_step)
        route.fulfill(**stream(step(), step(token, num_drafted, "stop")))

    page.route(CHAT, answer)
    green = button(page, "Send").evaluate("send => getComputedStyle(send).backgroundColor")
    for number, (*_, words, won) in enumerate(races):
        ask(page, "one")
        verdict = page.locator(".verdict").nth(number)
        expect(verdict).to_have_text(words)
        assert (verdict.evaluate("verdict => getComputedStyle(verdict).color") == green) == won


def test_sampling_is_the_models_own_and_greedy_only_where_it_names_none(page, reciter):
    sent, temperature = sent_requests(page), page.get_by_label("Temperature")
    ask(page, "one")
    wait_for_turn(page)
    change_card(page, reciter, sampling_defaults={"temperature": 0.6, "top_k": 20})
    page.get_by_role("switch").check()
    ask(page, "two")
    wait_for_turn(page, 2)
    expect(temperature).to_have_attribute("placeholder", "0.6")
    page.get_by_role("switch").uncheck()
    temperature.fill("0")
    ask(page, "three")
    wait_for_turn(page, 3)
    chosen = [{name: body[name] for name in body.keys() & {"temperature", "max_tokens", "seed"}} for body in sent]
    shared = {"seed": sent[1]["seed"]}
    assert chosen == [{"temperature": 0, "max_tokens": 512}, shared, shared, {"temperature": 0}]


def test_a_reload_keeps_the_conversation_and_the_typed_text_but_not_the_key(page, server):
    sent = sent_requests(page)
    page.get_by_role("switch").check()
    ask(page, "<i>one</i>")
    wait_for_turn(page)
    page.get_by_label("Message").fill("two")
    shown = page.get_by_role("main").inner_html()
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("two")
    expect(page.get_by_role("switch")).to_be_checked()
    assert page.get_by_role("main").inner_html() == shown
    assert server.api_key not in page.evaluate("JSON.stringify(sessionStorage)")
    assert page.evaluate("localStorage.length") == 0  # which other tabs would share
    unlock(page, server)
    page.keyboard.press("Enter")
    wait_for_turn(page, 2)
    assert contents(sent[-1]) == ["<i>one</i>", REPLY, "two"]
    button(page, "New chat").click()
    page.reload()
    expect(page.locator(".question")).to_have_count(0)


def test_a_reload_in_mid_reply_keeps_what_had_come_and_says_so(page, endless):
    add_to_next_request(page, endless)
    ask(page, "one")
    wait_for_tokens(page)
    page.reload()
    expect(page.locator(".text")).to_contain_text("abcdef")
    expect(page.locator(".figures")).to_contain_text("interrupted")
    expect(page.get_by_role("alert")).to_contain_text("reloaded")


def test_the_page_works_when_the_browsers_storage_is_full_and_says_so(page):
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') } }")
    ask(page, "one")
    expect(page.locator(".text")).to_have_text(REPLY)
    expect(page.get_by_text("a reload would lose it")).to_be_visible()


def test_a_draft_that_is_rejected_inside_an_emoji_shows_no_broken_character(page):
    add_to_next_request(page, {"prediction": {"type": "content", "content": "Roses 😀😀😀😀"}})
    ask(page, "one")
    wait_for_turn(page)
    expect(page.locator(".lane .rejected").first).to_contain_text("😀")
    assert "\N{REPLACEMENT CHARACTER}" not in page.locator(".text").text_content()


def test_markdown_keeps_its_draft_marks_and_hostile_markdown_stays_text(page):
    hostile = "![a](/health) [b](javascript:alert(1)) <style>@import '/health'</style> <a href=//a.example>c</a>"
    accepted, own = "Some **bo", f"ld**\n\n```html\n<script>alert(1)</script>\n```\n{hostile}"
    only_step = step(finish_reason="stop")
    only_step["choices"][0]["delta"]["content"] = accepted + own
    only_step["choices"][0]["draft"] |= {"accepted_text": accepted, "rejected_text": "*x", "own_text": own}
    page.route(CHAT, lambda route: route.fulfill(**stream(only_step)))
    ask(page, "one")
    for kind, text in (("accepted", "bo"), ("rejected", "*x"), ("own", "ld")):
        expect(page.locator(f".text strong .{kind}")).to_have_text(text)
    expect(page.locator(".text pre code")).to_have_text("<script>alert(1)</script>")
    expect(page.locator(".text p").last).to_have_text(hostile)
    assert page.locator(".text").locator("script, img, style, a").count() == 0


def test_reasoning_is_folded_away_with_its_marks_and_without_its_markers(page):
    add_to_next_request(page, {"chat_template_kwargs": {"cue": "<1>"}})
    ask(page, "one")
    wait_for_turn(page)
    expect(page.locator(".text")).to_have_text(re.compile("^<tool_call>.*Oslo"))
    expect(page.locator(".thoughts")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.locator(".thoughts")).to_have_text("Hm, a tool.")
    expect(page.locator(".thoughts .accepted")).to_have_text("Hm, a tool.")
    expect(page.locator(".thoughts")).to_be_visible()


def test_the_system_prompt_and_images_are_sent_given_back_after_a_refusal_and_kept(page, reciter):
    sent, alert, chooser = sent_requests(page), page.get_by_role("alert"), page.locator("#files")
    expect(button(page, "Attach images")).to_be_hidden()
    chooser.set_input_files(CAT)
    expect(alert).to_have_text("This model does not read images.")
    change_card(page, reciter, vision=True)
    page.reload()
    with page.expect_file_chooser() as opened:
        button(page, "Attach images").click()
    opened.value.set_files([CAT, __file__])
    expect(alert).to_have_text("test_page.py is not an image.")
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.route(CHAT, lambda route: route.fulfill(status=400, json={"error": {"message": "no"}}), times=1)
    ask(page, "one")
    expect(alert).to_have_text("No.")
    expect(button(page, "Remove cat.jpg")).to_be_visible()
    page.route(CHAT, lambda route: route.fulfill(**stream(step(finish_reason="stop"))))
    page.keyboard.press("Enter")
    expect(page.locator(".text")).to_have_text(["word"])
    page.reload()
    expect(page.get_by_alt_text("cat.jpg")).not_to_have_js_property("naturalWidth", 0)
    chooser.set_input_files(CAT)
    button(page, "Remove cat.jpg").click()
    ask(page, "two")
    wait_for_turn(page, 2)
    url = f"data:image/jpeg;base64,{base64.b64encode(CAT.read_bytes()).decode()}"
    asked = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "one"}]
    assert contents(sent[-1]) == ["Be brief.", asked, "word ", "two"]
    assert sent[-1]["messages"][0]["role"] == "system"
