"""What a reply looks like."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.page import ChatPage

pytestmark = pytest.mark.slow

CODE = "def f(x):\n    return x < 1  # " + "long " * 30
MARKDOWN = f"""# Title

Some **bold** text for $5 or $6, setup.py, and \\(x^2\\).

```python
{CODE}
```

| a | b |
|---|--:|
| 1 | 2 |

$$\\frac{{1}}{{2}}$$

3. three"""
MARKUP = """<img src=x onerror="document.title='run'"><b>bold</b><script>alert(1)</script>"""


def test_markdown_is_laid_out_and_code_is_copied(chat, says, tmp_path):
    says(MARKDOWN)
    chat.say("Show me")
    expect(chat.reply.locator("strong")).to_have_text("bold")
    expect(chat.reply.locator(".hljs-keyword")).to_have_text(["def", "return"])
    expect(chat.reply.locator("td[align=right]")).to_have_text("2")
    expect(chat.reply.locator("ol")).to_have_attribute("start", "3")
    expect(chat.reply).to_contain_text("$5 or $6")
    counts = [chat.reply.locator(tag).count() for tag in ("math", "msup", "mfrac", "a")]
    assert counts == [2, 1, 1, 0]
    chat.button("Copy code").click()
    assert chat.clipboard() == CODE
    chat.button("Copy reply").click()
    assert chat.clipboard() == MARKDOWN
    for selector in ("html", "#scroller"):
        assert chat.page.locator(selector).evaluate("e => e.scrollWidth <= e.clientWidth")
    assert chat.page.locator("header").bounding_box()["height"] < 64
    chat.page.screenshot(path=tmp_path / "page.png")


def test_a_models_text_neither_runs_nor_fetches(chat, stage, says):
    links = f"![picture]({stage.url}/seen) [a](javascript:alert(1)) [b](/sleep) "
    says(f"{MARKUP}\n\n{links}$\\href{{/seen}}{{c}}$ $\\includegraphics{{/seen}}$")
    chat.say(MARKUP)
    expect(chat.answers).to_contain_text(MARKUP)
    expect(chat.questions).to_have_text(MARKUP)
    assert chat.page.locator("body :is(img, b, script)").count() == 0
    expect(chat.reply.locator("[href]")).to_have_text(["picture"])
    expect(chat.reply.locator("[href]")).to_have_attribute("rel", "noopener noreferrer")
    assert not [url for url in chat.urls if "seen" in url or not url.startswith(stage.url)]
    assert chat.page.title() != "run"


def test_an_equations_label_names_no_part_of_the_page(chat, says):
    says(r"$$\begin{equation}a\label{send}\end{equation}$$ By $\eqref{send}$.")
    chat.say("Prove it")
    expect(chat.reply.locator("math, a")).to_have_count(2)
    assert chat.reply.locator("[id], [href]").count() == 0


def test_reasoning_is_folded_and_the_speed_is_shown(chat, stage):
    stage.says("Let me see.\n</think>\n\nIt is a rather long answer.")
    chat.say("Think")
    expect(chat.answers).to_have_text("It is a rather long answer.")
    expect(chat.reply.get_by_text("Let me see.")).to_be_hidden()
    chat.reply.get_by_text("Reasoning").click()
    expect(chat.reply.get_by_text("Let me see.")).to_be_visible()
    expect(chat.reply.locator(".speed")).to_have_text(re.compile(r"\d tokens · .*first in \d"))


def test_a_trained_model_is_cut_off_and_continues(context, assistant):
    chat = ChatPage(context, assistant.url)
    chat.set({"Temperature": "0", "Most tokens in a reply": "4"})
    chat.say("What is the capital of France?")
    expect(chat.reply).to_contain_text("cut off by the token limit")
    start = chat.answers.inner_text()
    assert "Paris" not in start
    chat.set({"Most tokens in a reply": "32"})
    chat.press("Continue")
    expect(chat.answers).to_have_text(re.compile(f"^{start} .*Paris"))
    expect(chat.reply.locator(".speed")).to_contain_text(re.compile(r"\d tokens/s"))
