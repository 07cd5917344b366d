"""The live page, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

from kvresume.connectors.status import server
from kvresume.settings import TOKEN_VARIABLE
from tests.rig.browser import browser_page
from tests.rig.engine import tokens

pytestmark = pytest.mark.any_release
HOSTILE = """"'></td></script><img src=x onerror=alert(1)>&amp;"""
expect.set_options(timeout=30_000)


@pytest.mark.parametrize("width", [1280, 380])
def test_page_shows_causes_waiters_and_hostile_text(start, monkeypatch, width):
    monkeypatch.setattr(server, "SAMPLE_SECONDS", 0.05)
    engine = start({"status_port": 0})
    with browser_page(viewport={"width": width, "height": 800}) as page:
        page.goto(engine.connector.status_server.url)
        expect(page.locator("#reasons")).to_have_text("Nothing has been recomputed.")

        prompt = engine.stored_turn(tokens(100), session_id=HOSTILE)
        prompt[40] = 7
        engine.submit(HOSTILE, prompt, 1, session_id=HOSTILE)
        engine.drain()
        engine.clear_gpu()
        make_room = engine.hog(13)
        engine.submit("w" * 500, [*prompt, 1], 1)
        engine.step()
        expect(page.locator("#waiting")).to_contain_text("gpu_capacity")
        make_room()
        expect(page.locator("#reasons")).to_contain_text(
            re.compile("history_rewritten71.*only append")
        )
        expect(page.locator("#figures")).to_contain_text("31.0%")  # 32 of 103 tokens
        written = f"Written per reused token{engine.status['saved_bytes'] / 32 / 1024:.1f} KiB"
        expect(page.locator("#figures")).to_contain_text(written)
        expect(page.locator("#conversations")).to_contain_text(HOSTILE)
        expect(page.locator("#reuse [title*='recomputed 68.9%']")).to_be_visible()
        expect(page.locator("#tiers")).to_contain_text("13 of 16")
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.locator("#misses").get_by_role("button", name=HOSTILE).click()
        expect(page.locator("dialog")).to_contain_text("history_rewritten at token 40")
        expect(page.locator("dialog h2")).to_have_text(HOSTILE)
        assert page.locator("img").count() == 0
        page.get_by_role("button", name="Close").click()
        page.get_by_label("Request id").fill("unknown")
        page.keyboard.press("Enter")
        expect(page.locator("dialog")).to_contain_text("has that id")

        engine.close()
        expect(page.locator("#alerts")).to_contain_text("No news from the engine")


def test_page_asks_for_the_token_and_shows_an_outage(start, redis, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "sesame")
    engine = start({"status_port": 0, "store": redis.url})
    with browser_page() as page:
        page.goto(engine.connector.status_server.url)
        for token, part in (("wrong", "#alerts p"), ("sesame", "main")):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("status token").fill(token)
            page.keyboard.press("Enter")
            expect(page.locator(part)).to_be_visible()
        redis.kill()
        expect(page.locator("#alerts")).to_contain_text("Set aside (directory)")
