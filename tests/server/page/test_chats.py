"""Sending, saving, editing and failing."""

import random

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.dialects import KEY
from tests.support.images import data_url, drawing, file_of
from tests.support.page import ChatPage

pytestmark = pytest.mark.slow

COMPLETIONS = "**/v1/chat/completions"


def hold_next_request(chat):
    held = []
    chat.page.route(COMPLETIONS, lambda route: held.append(route), times=1)
    return held


def test_settings_and_indentation_reach_the_model(chat, stage, says):
    chat.set({"System prompt": "Be brief.", "Temperature": "0", "Top k": "7"})
    chat.page.reload()
    says("Yes.")
    chat.say("    indented\n")
    assert chat.sent == [("system", "Be brief."), ("user", "    indented\n")]
    assert (stage.params[-1].temperature, stage.params[-1].top_k) == (0, 7)
    assert "top_p" not in chat.bodies[-1]


def test_a_double_click_sends_once_and_stops_nothing(chat, says):
    says("One.", "Two.")
    held = hold_next_request(chat)
    chat.box.fill("First")
    chat.button("Send").dblclick(delay=50)
    expect(chat.button("Stop")).to_be_visible()
    held[0].continue_()
    chat.wait()
    chat.say("Second")
    assert chat.sent == [("user", "First"), ("assistant", "One."), ("user", "Second")]


def test_a_stopped_message_stays_in_the_context(chat, says):
    hold_next_request(chat)
    chat.box.fill("First")
    chat.button("Send").click()
    chat.press("Stop")
    says("Both.")
    chat.say("Second")
    assert chat.sent == [("user", "First\n\nSecond")]


def test_edits_and_retries_keep_what_they_replace(chat, says):
    says("One.", "Again.", "Edited.", "Next.")
    chat.say("First")
    chat.press("Retry")
    expect(chat.answers).to_have_text(["Again."])
    chat.button("Edit").click()
    chat.page.get_by_label("Edit message").fill("Better")
    chat.press("Save and send")
    assert chat.sent == [("user", "Better")]
    chat.page.reload()
    expect(chat.answers).to_have_text(["Edited."])
    chat.press("Previous version")
    expect(chat.answers).to_have_text(["Again."])
    chat.press("Previous version")
    chat.say("More")
    assert chat.sent == [("user", "First"), ("assistant", "One."), ("user", "More")]


def test_chats_are_saved_found_renamed_and_deleted_in_every_tab(chat, context, stage, says):
    says("Apples.", "Pears.")
    chat.say("First")
    chat.press("New chat")
    other = ChatPage(context, stage.url)
    chat.say("Second")
    expect(other.list_chats()).to_have_text(["Second", "First"])
    chat.box.fill("a draft")
    chat.page.reload()
    expect(chat.answers).to_have_text(["Pears."])
    expect(chat.box).to_have_value("a draft")
    chat.list_chats()
    chat.page.get_by_label("Search chats").fill(" APPLES")
    expect(chat.list_chats()).to_have_text(["First"])
    chat.list_chats().click()
    expect(chat.answers).to_have_text(["Apples."])

    chat.page.on("dialog", lambda dialog: dialog.accept("Fruit"))
    chat.list_chats()
    chat.button("Rename").click()
    with chat.page.expect_download() as download:
        chat.button("Download").click()
    assert download.value.path().read_text() == "# Fruit\n\n## You\n\nFirst\n\n## m\n\nApples.\n"
    chat.button("Delete").click()
    expect(other.list_chats()).to_have_text(["Second"])
    expect(chat.answers).to_have_count(0)


def test_an_open_edit_outlasts_a_change_of_model_and_can_drop_a_file(chat, says):
    says("One.", "Two.")
    file = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"Notes"}
    chat.page.locator("#files").set_input_files(file)
    expect(chat.button("Remove notes.txt")).to_be_visible()
    chat.say("First")
    chat.button("Edit").click()
    chat.page.get_by_label("Edit message").fill("Better")
    chat.page.get_by_label("Model").dispatch_event("change")
    chat.button("Remove notes.txt").click()
    chat.press("Save and send")
    assert chat.sent == [("user", "Better")]
    chat.press("Previous version")
    expect(chat.questions).to_have_text(["First"])


def test_two_tabs_take_turns_in_one_chat(chat, context, stage, says):
    says("One.", "Two.")
    other, held = ChatPage(context, stage.url), hold_next_request(chat)
    chat.box.fill("First")
    chat.button("Send").click()
    other.list_chats().click()
    other.say("Second")
    expect(other.page.locator("#problem")).to_contain_text("Another tab is writing")
    held[0].continue_()
    expect(other.reply.get_by_role("button", name="Continue")).to_have_count(0)
    expect(other.answers).to_have_text(["One."])
    other.press("Send")
    expect(chat.answers).to_have_text(["One.", "Two."])


def test_a_full_context_drops_the_oldest_turns_and_says_so(chat, stage, says):
    each = len(stage.llm.get_tokenizer().encode("word " * 100)) / 100
    words = "word " * int(300 / each)  # The context holds three such turns.
    says(*["Noted."] * 20)
    for turn in range(4):
        chat.say(f"{turn} {words}")
    expect(chat.reply).to_contain_text("did not see the first 4 messages")
    expect(chat.answers).to_have_text(["Noted."] * 4)
    assert [text[0] for role, text in chat.sent if role == "user"] == ["2", "3"]

    chat.say(words * 4)
    expect(chat.reply.get_by_role("alert")).to_contain_text("Edit it to be shorter")
    expect(chat.reply.get_by_role("alert")).to_be_in_viewport()
    chat.button("Edit").click()
    chat.page.get_by_label("Edit message").fill("Short")
    chat.press("Save and send")
    expect(chat.answers).to_have_text(["Noted."] * 5)


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "status 502"),
        (lambda route: route.fulfill(body=": keep-alive\r\n\r\n"), "closed before"),
    ],
    ids=["down", "proxy", "cut"],
)
def test_a_failure_is_explained_and_can_be_retried(chat, says, failure, words):
    chat.page.route(COMPLETIONS, failure, times=1)
    chat.say("Hello")
    expect(chat.reply.get_by_role("alert")).to_contain_text(words)
    says("Back.")
    chat.press("Retry")
    expect(chat.answers).to_have_text(["Back."])


def test_an_open_page_asks_for_a_key_until_it_is_right(chat, says):
    chat.set({"API key": "stale"})
    expect(chat.page.get_by_text("The server refused that key.")).to_be_visible()
    chat.page.get_by_label("Key", exact=True).fill(f" {KEY} ")
    chat.button("Use key").click()
    says("In.")
    chat.say("Hello")
    expect(chat.answers).to_have_text(["In."])
    assert KEY not in chat.page.evaluate("JSON.stringify(localStorage)")


def test_the_picker_offers_the_models_that_chat_and_one_takes_an_image(context, several):
    chat = ChatPage(context, several.url)
    picker, picture = chat.page.get_by_label("Model"), drawing()
    file = {"name": "circle.png", "mimeType": "image/png", "buffer": file_of(picture)}
    expect(picker.locator("option")).to_have_text(["reader", "seer"])
    chat.set({"Most tokens in a reply": "3"})
    chat.say("Hello")
    chat.page.locator("#files").set_input_files(file)
    expect(chat.page.locator("#problem")).to_contain_text("reader cannot read images")

    picker.select_option("seer")
    chat.page.locator("#files").set_input_files(file)
    expect(chat.button("Remove circle.png")).to_be_visible()
    chat.say("What is it?")
    assert [body["model"] for body in chat.bodies] == ["reader", "seer"]
    assert chat.sent[-1][1][0]["image_url"]["url"] == data_url(picture)
    expect(chat.reply.locator(".speed")).to_contain_text("first in")
    chat.page.reload()
    expect(picker).to_have_value("seer")
    expect(chat.page.get_by_alt_text("circle.png")).to_have_js_property("naturalWidth", 320)


def test_a_photo_larger_than_a_request_is_shrunk_and_older_ones_make_way(context, several):
    chat = ChatPage(context, several.url)
    noise = Image.frombytes("RGB", (4096, 600), random.Random(0).randbytes(4096 * 600 * 3))
    photo = {"name": "photo.png", "mimeType": "image/png", "buffer": file_of(noise)}
    assert len(photo["buffer"]) * 4 / 3 > 8 << 20
    chat.page.get_by_label("Model").select_option("seer")
    chat.set({"Most tokens in a reply": "1"})
    chat.page.locator("#files").set_input_files(photo | {"buffer": b"torn"})
    expect(chat.page.locator("#problem")).to_contain_text("photo.png is not an image")
    for _ in range(2):
        chat.page.locator("#files").set_input_files(photo)
        expect(chat.button("Remove photo.png")).to_be_visible()
        chat.say("What is it?")
        expect(chat.reply.locator(".speed")).to_contain_text("first in")
    expect(chat.reply).to_contain_text("did not see the first 2 messages")
    expect(chat.page.get_by_alt_text("photo.png").last).to_have_js_property("naturalWidth", 2048)


def test_files_are_attached_or_refused_by_name(chat, says):
    def attach(name, content, kind="text/plain"):
        file = {"name": name, "mimeType": kind, "buffer": content}
        chat.page.locator("#files").set_input_files(file)

    attach("program", b"\xff\xfe\x00")
    expect(chat.page.locator("#problem")).to_contain_text("program is neither")
    attach("notes.txt", "\ufeffcafé\r\nline".encode())
    expect(chat.button("Remove notes.txt")).to_be_visible()
    says("Read.")
    chat.say("Sum up")
    assert chat.sent == [("user", "File notes.txt:\ncafé\nline\n\nSum up")]
