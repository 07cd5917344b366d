"""The live page, in a real browser."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from kvresume.connectors.status import server
from kvresume.settings import TOKEN_VARIABLE, size_text
from tests.rig.browser import browser, browser_page
from tests.rig.config import BLOCK
from tests.rig.engine import tokens
from tests.rig.talk import Talk
from tests.rig.timed import ROOMY, measure_rate, timed_turn
from tests.test_status import run

pytestmark = pytest.mark.any_release
HOSTILE = """"'></td></script><img src=x onerror=alert(1)>&amp; #a=%41+b"""
CLOCK_TIME = r"\d\d:\d\d:\d\d"
PORT = {"status_port": 0}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def chromium():
    with browser() as chromium:
        yield chromium


@pytest.fixture
def visit(chromium):
    @contextmanager
    def visit(engine, width=1280, address=""):
        with browser_page(chromium, viewport={"width": width, "height": 700}) as page:
            page.clock.install()
            page.goto(f"{engine.connector.status_server.url}/{address}")
            yield page

    return visit


def hurry(page):
    """Spares the wait for the next refresh, unless one is under way."""
    page.clock.fast_forward(2000)


def search(page, text):
    page.get_by_label("Search").fill(text)
    page.keyboard.press("Enter")


def rewrite(engine, name, seed=0):
    """Two turns. The second gets 32 tokens restored, and recomputes 71."""
    prompt = engine.stored_turn(tokens(100, seed), session_id=name)
    prompt[40] = 7
    request = engine.turn(prompt, session_id=name)
    engine.clear_gpu()
    return request


def cells(row):
    return row.locator("td").all_inner_texts()


def test_page_shows_causes_and_keeps_text_as_text(start, visit, monkeypatch):
    monkeypatch.setattr(server, "SAMPLE_SECONDS", 0.05)
    engine = start(PORT)
    with visit(engine) as page:
        expect(page.locator("#reasons")).to_have_text("Nothing has been recomputed.")
        prompt = engine.stored_turn(tokens(100), session_id=HOSTILE)
        prompt[40] = 7
        engine.submit(f"1{HOSTILE}", prompt, 1, session_id=HOSTILE)
        engine.drain()
        hurry(page)
        expect(page.locator("#reasons")).to_contain_text(
            re.compile("history_rewritten71.*only append")
        )
        expect(page.locator("#figures")).to_contain_text("31.0%")  # 32 of 103 tokens
        written = f"Written per reused token{engine.status['saved_bytes'] / 32 / 1024:.1f} KiB"
        expect(page.locator("#figures")).to_contain_text(written)
        expect(page.locator("#reuse [title*='recomputed 68.9%']")).to_be_visible()

        page.locator("#misses").get_by_title(f"1{HOSTILE}").click()
        expect(page.locator("dialog")).to_contain_text("history_rewritten at token 40")
        expect(page.locator("dialog h2")).to_have_text(f"Request 1{HOSTILE}")
        page.locator("dialog").get_by_title(HOSTILE, exact=True).click()
        expect(page.locator("dialog h2")).to_have_text(f"Conversation {HOSTILE}")
        expect(page.locator("dialog tbody tr")).to_have_count(2)
        assert page.locator("img").count() == 0
        page.get_by_role("button", name="Close").click()
        search(page, "un.*known")
        expect(page.locator("dialog")).to_contain_text("0 requests among this engine's last 2")


def test_prefill_saved_and_lost_are_marked_as_estimates(start, visit):
    engine = start(PORT, **ROOMY)
    rewrite(engine, "talk")
    with visit(engine) as page:
        figures = page.locator("#figures")
        expect(figures).to_contain_text("Prefill saved (estimate)–32 tokens restored")  # noqa: RUF001
        measure_rate(engine, 10)
        hurry(page)
        expect(figures).to_contain_text("Prefill saved (estimate)≈ 3.2 s")
        expect(figures).to_contain_text("Prefill lost (estimate)≈ 7.1 s")


def test_conversation_has_all_its_turns_by_click_search_and_address(start, visit):
    engine, prompt, requests = start(PORT), tokens(40), []
    for _ in range(4):
        requests.append(timed_turn(engine, prompt, 1, session_id="fix-login"))
        engine.turn(tokens(20, len(requests)), session_id="fix-login-too")
        engine.clear_gpu()
        prompt = [*requests[-1].all_token_ids, *tokens(6)]
    with visit(engine) as page:
        rows = page.locator("dialog tbody tr")
        page.locator("#conversations [data-key=fix-login] .bar").click()  # anywhere in the row
        expect(rows).to_have_count(4)
        expect(rows.locator("td:first-child")).to_have_text([x.request_id for x in requests[::-1]])
        _, turn, arrived, *rest = cells(rows.first)
        assert (turn, bool(re.search(CLOCK_TIME, arrived))) == ("4", True)
        assert rest == ["finished", "70", "3 s", "4 s", "6 s", "host 63\nnew 7"]
        assert cells(rows.last)[-1] == "new 40"

        rows.nth(1).click()
        expect(page.locator("dialog")).to_contain_text("Turn 3 of fix-login")
        page.go_back()
        expect(rows.locator("td:nth-child(2)")).to_have_text(["4", "3", "2", "1"])
        page.reload()
        expect(rows).to_have_count(4)
        for text, heading in (
            ("fix-login", "Conversation fix-login"),
            ("LOGIN", "Ids and names with LOGIN"),
            (requests[3].request_id, f"Request {requests[3].request_id}"),
        ):
            page.keyboard.press("Escape")
            expect(page.locator("dialog")).to_be_hidden()
            search(page, text)
            expect(page.locator("dialog h2:visible")).to_have_text(heading)
            if text == "LOGIN":
                expect(rows).to_have_count(8)


def test_stopped_engine_is_plainly_stale_wherever_the_page_is_scrolled(start, visit):
    engine = start(PORT)
    rewrite(engine, "talk")
    with visit(engine) as page:
        page.locator("#misses a").first.scroll_into_view_if_needed()
        expect(page.locator("h1")).not_to_be_in_viewport()
        expect(page.locator("main")).to_have_css("filter", "none")
        page.locator("#conversations a").click()
        expect(page.locator("dialog tbody tr")).to_have_count(2)
        engine.close()
        hurry(page)
        stale = re.compile(f"Stale: last updated at .*{CLOCK_TIME}.*doesn't answer")
        expect(page.locator("dialog")).to_contain_text(stale)
        expect(page.locator("dialog tbody tr")).to_have_count(2)
        page.keyboard.press("Escape")
        alert = page.locator("#alerts p")
        expect(alert).to_have_text(stale)
        expect(alert).to_be_in_viewport(ratio=1)
        expect(page.locator("h1")).not_to_be_in_viewport()
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
        text = alert.inner_text()
        page.clock.fast_forward(60_000)
        assert alert.inner_text() == text


def test_engine_that_hangs_is_stale_until_it_answers(start, visit):
    engine = start(PORT)
    with visit(engine) as page:
        expect(page.locator("main")).to_be_visible()
        gate = engine.gate(engine.connector.status_server, "_report")
        page.clock.fast_forward(8000)
        expect(page).to_have_title("kvresume (stale)")
        gate.open()
        expect(page).to_have_title("kvresume")
        expect(page.locator("#alerts p")).to_have_count(0)


@pytest.mark.parametrize("width", [1280, 390])
def test_first_screen_says_who_waits_for_what_now(start, visit, width):
    engine = start(PORT | {"max_wait": 5})
    make_more_room, make_room = engine.hog(2), engine.hog(11)
    first = engine.add(tokens(100), session_id="fix-login")
    engine.step(2)
    with visit(engine, width) as page:
        rows = page.locator("#waiting tbody tr")
        expect(rows).to_contain_text(re.compile("fix-login.*it needs 7, and the pool has 3 free"))
        expect(rows).to_be_in_viewport(ratio=1)
        expect(page.locator("#tiers")).to_contain_text("13 of 16")
        make_more_room()
        engine.step(seconds=6)
        engine.submit("w" * 9000, tokens(BLOCK, seed=1), 1)
        engine.step(2)
        hurry(page)
        expect(rows.first).to_contain_text("it needs 7, and the pool has 5 free")
        expect(rows.last).to_contain_text(f"as it is past max_waitBehind {first.request_id}")
        rows.last.locator("small a").first.click()
        expect(page.locator("dialog b")).to_have_text("queued")
        make_room()


def test_open_request_is_followed_to_its_end(start, visit):
    engine = start(PORT)
    request = engine.add(tokens(40), reply=20)
    engine.run_until(lambda: request.num_output_tokens)
    with visit(engine, address=f"#request={request.request_id}") as page:
        expect(page.locator("dialog b")).to_have_text("running")
        engine.drain()
        hurry(page)
        expect(page.locator("dialog b")).to_have_text("finished")
        expect(page.locator("dialog")).to_contain_text("20 tokens generated")


def test_focus_stays_while_rows_change_and_move(start, visit):
    engine = start(PORT)
    prompts = {name: engine.stored_turn(tokens(20, ord(name)), session_id=name) for name in "abc"}
    make_room = engine.hog(13)
    waiter = engine.add(tokens(100), session_id="d")
    engine.step(2)
    with visit(engine) as page:
        links = page.locator("#conversations a")
        expect(links).to_have_text([*"dcba"])
        links.nth(1).focus()
        page.keyboard.press("Tab")
        for name, order in ("b", "bdca"), ("a", "abdc"):
            engine.turn(prompts[name], session_id=name)
            hurry(page)
            expect(links).to_have_text([*order])
            expect(page.locator(":focus")).to_have_text("b")

        links.last.hover()  # nothing moves under the mouse
        engine.turn(prompts["c"], session_id="c")
        hurry(page)
        expect(page.locator("#conversations [data-key=c] td").nth(1)).to_have_text("2")
        expect(links).to_have_text([*"abdc"])

        page.locator("#waiting a").first.focus()
        make_room()
        engine.run_until(waiter.is_finished)
        hurry(page)
        expect(page.locator("#waiting")).to_have_text("No request is waiting.")
        expect(page.locator("#waiting")).to_be_focused()


def test_nothing_overflows_or_is_squeezed_on_a_phone(start, visit):
    engine, name = start(PORT), "s" * 256
    request = rewrite(engine, name)
    make_room = engine.hog(13)
    engine.submit("w" * 500, tokens(100, seed=1), 1, session_id=name)
    engine.step(2)
    overflowing = """[...document.querySelectorAll("html, body *")]
        .filter((one) => one.clientWidth && one.scrollWidth > one.clientWidth + 1)
        .map((one) => one.id || one.tagName)"""
    with visit(engine, 390) as page:
        advice = page.locator("#reasons td", has_text="only append")
        assert advice.bounding_box()["width"] > 300
        assert page.evaluate(overflowing) == []
        for kind, value in ("Conversation", name), ("Request", request.request_id):
            page.evaluate("(hash) => { location.hash = hash }", f"{kind.lower()}={value}")
            expect(page.locator("dialog h2")).to_have_text(f"{kind} {value}")
            assert page.evaluate(overflowing) == []
        assert page.locator("dialog td", has_text="only append").bounding_box()["width"] > 300
    make_room()


@pytest.mark.parametrize("width", [1280, 390])
def test_long_names_are_told_apart_wherever_they_differ(start, visit, width):
    engine, pad = start(PORT), "x" * 40
    names = [f"{pad}{one}{pad}{two}{pad}{end}" for one in "ab" for two in "ab" for end in "12"]
    names += [pad, f"{pad}x"]
    for seed, name in enumerate(names):
        engine.turn(tokens(5, seed), 1, session_id=name)
    with visit(engine, width) as page:
        links = page.locator("#conversations a")
        expect(links).to_have_count(len(names))
        labels = links.all_inner_texts()
        assert (len(set(labels)), max(map(len, labels)) < 40) == (len(names), True)
        assert page.locator("#conversations").evaluate("(x) => x.scrollWidth <= x.clientWidth")
        links.last.click()
        expect(page.locator("dialog h2")).to_have_text(f"Conversation {names[0]}")


def test_all_misses_of_a_reason_can_be_found_with_their_times(start, visit):
    engine = start(PORT)
    rewritten = [rewrite(engine, f"talk-{seed}", seed).request_id for seed in range(3)]
    prompt = engine.stored_turn(tokens(100, seed=9), session_id="tenant")
    salted = engine.turn(prompt, session_id="tenant", cache_salt="other")
    with visit(engine) as page:
        rows = page.locator("dialog tbody tr")
        page.locator("#reasons td", has_text="only append").click()
        expect(rows.locator("td:first-child > div > div > a")).to_have_text(rewritten[::-1])
        expect(rows).to_contain_text([re.compile(f"{CLOCK_TIME}.*tokens, at token 40")] * 3)
        page.evaluate("location.hash += '&limit=2'")
        expect(rows).to_have_count(2)
        page.get_by_role("link", name="Show more").click()
        expect(rows).to_have_count(3)
        page.keyboard.press("Escape")
        search(page, "other_namespace")
        expect(rows).to_have_text([re.compile(f"^{salted.request_id}tenant")])


def test_explanation_links_to_the_request_that_it_was_compared_with(start, visit):
    engine = start(PORT)
    first = engine.turn(tokens(100), session_id="talk")
    second = engine.turn([7, *first.all_token_ids[1:], *tokens(5)], session_id="talk")
    with visit(engine, address=f"#request={second.request_id}") as page:
        dialog = page.locator("dialog")
        expect(dialog).to_contain_text(f"Computed before by {first.request_id}")
        dialog.locator("p", has_text="Compared with").get_by_role("link").click()
        expect(dialog.locator("h2")).to_have_text(f"Request {first.request_id}")
        expect(dialog).to_contain_text("No request that this engine remembers is like this one")


def test_page_and_command_say_what_would_help_most(tight, visit):
    engine = tight(PORT | {"store": "memory"})
    with visit(engine) as page:
        expect(page.locator("#help")).to_contain_text("would have saved nothing")
        for talk in [Talk(engine, 18, seed) for seed in range(4)] * 2:
            talk.turn()
        for seed in (10, 11):
            engine.turn(tokens(40, seed) + tokens(100, seed=12))
        hurry(page)
        status = engine.status
        best = max(status["more_room"], key=lambda one: one["tokens"])
        setting = f"host_memory of {size_text(best['bytes'])}"
        gain = f"recomputing about {best['tokens']:,} tokens"
        late = f"{status['late_shared_tokens']} new tokens were shared text that came late. Put"
        expect(page.locator("#help li").first).to_have_text(f"{setting} would have saved {gain}.")
        expect(page.locator("#help")).to_contain_text(late)
        page.locator("#help").get_by_role("link", name="evicted_from_host").click()
        expect(page.locator("dialog h2")).to_have_text("Recomputed for evicted_from_host")
    with ThreadPoolExecutor() as pool:  # this thread has Playwright's event loop
        text = pool.submit(run, engine, "status").result().stdout
    assert re.search(f"what would help most.*{setting} +{gain}", text, re.DOTALL)
    assert late in text


def test_page_asks_for_the_token_and_shows_an_outage(start, visit, redis, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame")
    with ThreadPoolExecutor() as pool:  # this thread has Playwright's event loop
        engine = pool.submit(start, PORT | {"store": redis.url}).result()
    with visit(engine) as page:
        for token, part in (("wrong", "#alerts p"), ("sesame", "main")):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("status token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator(part)).to_be_visible()
        redis.kill()
        expect(page.locator("#alerts")).to_contain_text("Set aside (directory)")
