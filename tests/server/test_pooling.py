"""The pooling routes, through the `openai` client where it has them."""

import asyncio
import json

import openai
import pytest
from numpy.testing import assert_allclose

from engine.server.batch import answer_lines, check_lines
from engine.server.dialects import endpoints_with_bodies
from engine.server.job import Job
from engine.server.models.served import OneModel
from engine.server.service import Service
from engine.server.settings import ApiSettings
from tests.support.pooling import TEXTS, embeddings, save_tiny, write_modules
from tests.support.qwen3_pooling import DOCUMENTS, QUERY, as_its_card_does, save_qwen3


def post(client, path, **body):
    return client.post(f"http://testserver{path}", cast_to=object, body=body)


def test_embeddings(in_process, tmp_path):
    folder = write_modules(save_tiny(tmp_path, "BertModel"), Pooling={"a": 1}, Normalize={})
    with in_process(folder, server={"api_key": "unused"}) as (client, llm):
        outputs = asyncio.run(llm.embed(TEXTS))
        ids, expected = [each.prompt_token_ids for each in outputs], embeddings(outputs)

        def embed(texts, **options):
            return client.embeddings.create(model="m", input=texts, **options)

        # The client asks for base64 unless it is told otherwise.
        for reply in (embed(TEXTS), embed(TEXTS, encoding_format="float"), embed(ids)):
            assert [item.embedding for item in reply.data] == expected
            assert [item.index for item in reply.data] == list(range(len(TEXTS)))
            assert reply.usage.total_tokens == sum(map(len, ids))
        assert embed(ids[0]).data == embed(TEXTS[0]).data
        short = embed(TEXTS[0], dimensions=8).data[0].embedding
        norm = sum(x * x for x in expected[0][:8]) ** 0.5
        assert_allclose(short, [x / norm for x in expected[0][:8]], atol=1e-6)
        assert embed("a " * 99, extra_body={"truncate_prompt_tokens": 9}).usage.prompt_tokens == 9

        for texts, options, param, code in [
            ("a " * 99, {}, "input", "context_length_exceeded"),
            ([], {}, "input", "invalid_value"),
            (["a"] * 2049, {}, "input", "invalid_value"),
            ("a", {"dimensions": 33}, "dimensions", "invalid_value"),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                embed(texts, **options)
            assert (refusal.value.param, refusal.value.code) == (param, code)
        with pytest.raises(openai.BadRequestError, match=r"cannot generate.*/v1/embeddings"):
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": "a"}])
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").embeddings.create(model="m", input="a")
        metrics = client.get("http://testserver/metrics", cast_to=str)
        assert any("/v1/embeddings" in line and "401" in line for line in metrics.splitlines())
        paths = client.get("http://testserver/openapi.json", cast_to=object)["paths"]
        assert {"/v1/embeddings", "/v1/rerank", "/classify"} <= set(paths)

        line = {"custom_id": 1, "url": "/v1/embeddings", "body": {"input": TEXTS[0]}}
        lines, out = check_lines([(1, json.dumps(line).encode())], b"model"), []
        service = Service(llm, "m", ApiSettings())
        asyncio.run(answer_lines(service, lines, lambda _, text, error: out.append(text)))
        [result] = map(json.loads, out)
        assert result["version"] == 1
        assert result["response"]["body"]["data"][0]["embedding"] == expected[0]


def test_inputs_count_against_the_queue_before_they_are_tokenised(in_process, tmp_path):
    async def two_at_once(service):
        embed = endpoints_with_bodies()["/v1/embeddings"].answer
        calls = (embed(Job(OneModel(service), "id"), {"input": TEXTS}) for _ in range(2))
        return await asyncio.gather(*calls, return_exceptions=True)

    with in_process(save_tiny(tmp_path, "BertModel")) as (_, llm):
        service = Service(llm, "m", ApiSettings(), max_queued=len(TEXTS))
        first, second = asyncio.run(two_at_once(service))
        assert (len(first["data"]), second.status) == (len(TEXTS), 429)
        assert "data" in asyncio.run(two_at_once(service))[0]


def test_a_large_request_that_fills_the_queue_shuts_no_small_one_out(in_process, tmp_path):
    async def at_once(service, *sizes):
        embed = endpoints_with_bodies()["/v1/embeddings"].answer
        jobs = [Job(OneModel(service), "id") for _ in sizes]
        calls = (embed(job, {"input": ["a"] * size}) for job, size in zip(jobs, sizes, strict=True))
        return await asyncio.gather(*calls, return_exceptions=True)

    with in_process(save_tiny(tmp_path, "BertModel")) as (_, llm):
        service = Service(llm, "m", ApiSettings(), max_queued=40)
        first, second, small = asyncio.run(at_once(service, 40, 40, 2))
    assert (len(first["data"]), second.status, len(small["data"])) == (40, 429, 2)


@pytest.mark.slow
def test_a_decoder_ranks_in_its_prompt_by_the_instruction_given(in_process, tmp_path):
    folder = save_qwen3(tmp_path / "Qwen3-Reranker-tiny")
    with in_process(folder, runner="pooling", dtype="float32") as (client, _):
        ranked = post(client, "/rerank", query=QUERY, documents=DOCUMENTS)["results"]
        scores = [each["relevance_score"] for each in sorted(ranked, key=lambda x: x["index"])]
        assert_allclose(scores, as_its_card_does(folder), atol=1e-4)
        data = post(client, "/score", queries=QUERY, documents=DOCUMENTS, instruction="Be strict")
        expected = as_its_card_does(folder, "Be strict")
        assert_allclose([each["score"] for each in data["data"]], expected, atol=1e-4)
        with pytest.raises(openai.BadRequestError, match="instruction"):
            post(client, "/classify", input="a", instruction="Be strict")


def test_rerank(in_process, tmp_path):
    folder = save_tiny(tmp_path, "BertForSequenceClassification", num_labels=1)
    with in_process(folder) as (client, llm):
        scores = [output.outputs.score for output in asyncio.run(llm.score("Which?", TEXTS))]
        best = sorted(zip(scores, TEXTS, strict=True), reverse=True)
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            documents = [*TEXTS[:-1], {"text": TEXTS[-1]}]
            results = post(client, path, query="Which?", documents=documents, top_n=3)["results"]
            assert [(r["relevance_score"], r["document"]["text"]) for r in results] == best[:3]
            assert [TEXTS[result["index"]] for result in results] == [text for _, text in best[:3]]
        with pytest.raises(openai.BadRequestError, match="limit is 10,000 characters"):
            post(client, "/v1/rerank", query=" " * 10_001, documents=[""] * 2000)
        with pytest.raises(openai.BadRequestError, match="cannot embed"):
            client.embeddings.create(model="m", input="a")


@pytest.mark.parametrize("architecture", ["BertForSequenceClassification", "BertModel"])
def test_score_and_the_cutting_of_long_documents(in_process, tmp_path, architecture):
    with in_process(save_tiny(tmp_path, architecture, num_labels=1)) as (client, llm):

        def expected(queries, documents):
            return [each.outputs.score for each in asyncio.run(llm.score(queries, documents))]

        for path, first, second, queries in [
            ("/v1/score", "queries", "documents", "Which?"),
            ("/score", "text_1", "text_2", ["Who?"] + ["Which?"] * (len(TEXTS) - 1)),
        ]:
            data = post(client, path, **{first: queries, second: TEXTS})["data"]
            assert data == [
                {"object": "score", "index": index, "score": score}
                for index, score in enumerate(expected(queries, TEXTS))
            ]
        long = "one two three four " * 500  # Each word is a token.
        for body, param in [
            ({"queries": "a"}, "documents"),
            ({"queries": "a", "text_1": "a", "items": "b"}, "text_1"),
            ({"queries": ["a", "b"], "items": ["c"] * 3}, "items"),
            ({"data_1": "a", "data_2": long}, "data_2"),
        ]:
            with pytest.raises(openai.BadRequestError) as refusal:
                post(client, "/v1/score", **body)
            assert refusal.value.param == param

        def rerank(query, **limits):
            [result] = post(client, "/v2/rerank", query=query, documents=[long], **limits)[
                "results"
            ]
            assert result["document"]["text"] == long
            return [result["relevance_score"]]

        assert rerank("Which?", max_tokens_per_doc=3) == expected("Which?", "one two three")
        both = rerank("two four six", max_tokens_per_doc=1, max_tokens_per_query=2)
        assert both == expected("two four", "one")
        room = llm.max_model_len - (2 if architecture == "BertModel" else 4)
        fitting = expected("one", " ".join(long.split()[:room]))
        assert rerank("one") == rerank("one", max_tokens_per_doc=4096) == fitting


def test_classify(in_process, tmp_path):
    names = {0: "low", 1: "middle", 2: "high"}
    folder = save_tiny(tmp_path, "DistilBertForSequenceClassification", id2label=names)
    with in_process(folder) as (client, llm):
        expected = [output.outputs.probs for output in asyncio.run(llm.classify(TEXTS))]
        data = post(client, "/classify", input=TEXTS)["data"]
        assert [item["probs"] for item in data] == expected
        assert [item["label"] for item in data] == [names[p.index(max(p))] for p in expected]
        with pytest.raises(openai.BadRequestError, match="3 classes"):
            post(client, "/v1/rerank", query="a", documents=["b"])


def test_a_model_that_generates_neither_pools_nor_reads_images(in_process, tiny_chat_llama):
    with in_process(tiny_chat_llama) as (client, _):
        with pytest.raises(openai.BadRequestError, match="writes text, and cannot embed"):
            client.embeddings.create(model="m", input="a")
        content = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        with pytest.raises(openai.BadRequestError, match="reads text only"):
            client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": content}]
            )
