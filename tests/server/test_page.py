"""The page at /, in headless Chromium."""

import json
import re
import shutil

import pytest

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b>"


def test_the_page_may_load_nothing_from_elsewhere(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama) as (client, _):
        reply = client._client.get("/")
    assert "default-src 'none'" in reply.headers["content-security-policy"]
    assert not re.search(r"https?://|innerHTML", reply.text)


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH (apt install chromium)")
def test_a_chat_streams_and_the_models_text_stays_text(assistant, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        errors, bodies = [], []
        page.on("pageerror", lambda error: errors.append(error))

        def ask(question, **fields):
            def steer(route):
                bodies.append(route.request.post_data_json)
                route.continue_(post_data=json.dumps(bodies[-1] | fields))

            page.route("**/v1/chat/completions", steer, times=1)
            page.get_by_label("Message").fill(question)
            page.keyboard.press("Enter")
            return page.locator(".assistant").last

        page.goto(assistant.url)
        expect(page.locator("#setup")).to_contain_text(re.compile(r"platform\s*cpu.*attention"))
        reply = ask("What is the capital of France?", temperature=0)
        expect(reply.locator(".text")).to_contain_text("Paris")
        expect(page.locator("#send")).to_have_text("Send")
        expect(reply.locator(".speed")).to_contain_text(re.compile(r"\d tokens/s"))

        reply = ask(f"Repeat {MARKUP}", structured_outputs={"choice": [MARKUP]})
        expect(reply.locator(".text")).to_have_text(MARKUP)
        expect(page.locator("#send")).to_have_text("Send")
        assert [message["role"] for message in bodies[-1]["messages"]] == [
            "user",
            "assistant",
            "user",
        ]
        assert (page.locator("img, b").count(), page.title()) == (0, "m")

        reply = ask("Go on for ever", ignore_eos=True)
        expect(reply.locator(".speed")).to_contain_text("tokens/s")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#send")).to_have_text("Send")
        expect(ask("Fail", n=0).locator(".error")).to_contain_text("n: ")
        page.screenshot(path=tmp_path / "page.png")

        page.get_by_role("button", name="New chat").click()
        expect(page.locator("#hint")).to_be_visible()
        assert errors == []
