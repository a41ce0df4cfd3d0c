"""Images in chats and responses."""

import openai
import pytest

from tests.support.images import IMAGE_TOKEN_ID, Reference, data_url, noise, question, save_tiny_vlm

IMAGE = noise(70, 41)


def messages(*urls, role="user", **more):
    parts = [{"type": "image_url", "image_url": {"url": url, **more}} for url in urls]
    return [{"role": role, "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def test_images_reach_the_model(in_process, tmp_path):
    folder, url = save_tiny_vlm(tmp_path, "idefics3"), data_url(IMAGE)
    reference, chat = Reference(folder), question(IMAGE, "What is this?")
    limits = {"limit_mm_per_prompt": {"image": 2}, "max_image_pixels": 3000}
    with in_process(folder, dtype="float32", **limits) as (client, _):

        def ask(messages, **options):
            extra = {"return_token_ids": True}
            return client.chat.completions.create(
                model="m",
                messages=messages,
                max_tokens=5,
                temperature=0,
                extra_body=extra,
                **options,
            )

        for detail in ("low", "auto"):
            prompt, reply, _ = reference.answer(chat, 5, do_image_splitting=detail != "low")
            answer = ask(messages(url, detail=detail))
            assert (answer.prompt_token_ids, answer.choices[0].token_ids) == (prompt, reply)

        content = [{"type": "input_image", "image_url": url, "detail": "auto"}]
        content.append({"type": "input_text", "text": "What is this?"})
        response = client.responses.create(
            model="m",
            input=[{"role": "user", "content": content}],
            max_output_tokens=5,
            temperature=0,
        )
        assert response.output_text == answer.choices[0].message.content
        body = {"messages": messages(url)}
        assert (
            client.post("http://testserver/tokenize", cast_to=object, body=body)["tokens"] == prompt
        )
        tools = [{"type": "function", "function": {"name": "look"}}]
        with_tools = ask(messages(url), tools=tools)
        assert with_tools.prompt_token_ids.count(IMAGE_TOKEN_ID) == prompt.count(IMAGE_TOKEN_ID) > 0

        for bad, message in [
            (messages(url, url, url), "3 images and the limit is 2"),
            (messages(url, data_url(noise(60, 60))), "Image 1 has 3,600 pixels"),
            (messages("data:image/png;base64,AAAA"), "Image 0 is not a JPEG"),
            (messages((folder / "config.json").as_uri()), "neither data: nor http"),
            (messages(url, role="system"), "only a user's message"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message) as refusal:
                ask(bad)
            assert refusal.value.param.startswith("messages")
