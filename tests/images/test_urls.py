"""Data URLs, and fetching from a server of the test's own."""

import asyncio
import base64
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest

from engine import AsyncLLM, EngineError, RequestError
from engine.inputs import image_urls
from engine.inputs.image_urls import ImageUrls
from tests.support.images import data_url, noise, question, save_tiny_vlm

BODY = bytes(range(256))


def read(urls, url):
    return next(urls.read_each([url]))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.headers.append(self.headers)
        name, _, target = self.path[1:].partition("?")
        with suppress(OSError):
            if name == "drip":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n")
                while True:
                    self.wfile.write(b"x")
                    time.sleep(0.02)
            if name == "slow":
                time.sleep(0.1)
            if name == "held":
                self.server.release.wait()
            self.send_response({"to": 302, "loop": 307, "missing": 404}.get(name, 200))
            self.send_header("Location", target or self.path)
            if name == "vast":
                self.send_header("Content-Length", str(1 << 40))
            if name == "packed":
                self.send_header("Content-Encoding", "gzip")
            self.end_headers()
            self.wfile.write(BODY)
            while name == "endless":
                self.wfile.write(BODY)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.headers, server.release = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.release.set()
        server.shutdown()


def test_data_urls_as_they_are_typed():
    plain, urls = base64.b64encode(BODY).decode(), ImageUrls([])
    wrapped = base64.encodebytes(BODY).decode().replace("\n", "\r\n")
    safe = base64.urlsafe_b64encode(BODY).decode().rstrip("=")
    for text in (plain, wrapped, safe, quote(plain)):
        assert read(urls, f" DATA:image/jpg;charset=utf-8;BASE64,{text}\n") == BODY
    assert read(urls, f"data:image/png,{quote(BODY)}") == BODY
    with pytest.raises(RequestError, match="not valid base64"):
        read(urls, f"data:image/png;base64,b'{plain}'")


def test_only_listed_hosts_are_asked(server, tmp_path):
    for hosts in ([], ["localhost"], [f"127.0.0.1:{server.server_port ^ 1}"]):
        with pytest.raises(RequestError, match=r"127\.0\.0\.1.*--allowed-media-domains"):
            read(ImageUrls(hosts), server.url)
    with pytest.raises(RequestError, match="not allowed"):
        read(ImageUrls(["localhost"]), server.url.replace("//", "//localhost@"))
    assert server.paths == []

    urls = ImageUrls([f" Example.test, 127.0.0.1:{server.server_port}"])
    assert read(urls, f"{server.url}/to?/a%20b") == read(urls, f"{server.url}/a é") == BODY
    assert server.paths == ["/to?/a%20b", "/a%20b", "/a%20%C3%A9"]
    with pytest.raises(RequestError, match="'localhost', which is not allowed"):
        read(urls, f"{server.url}/to?http://localhost:{server.server_port}/elsewhere")
    assert "/elsewhere" not in server.paths
    (file := tmp_path / "image.png").write_bytes(BODY)
    for url in (file.as_uri(), str(file), f"{server.url}/to?{file.as_uri()}"):
        with pytest.raises(RequestError, match="neither data: nor http"):
            read(urls, url)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing", "404"),
        ("loop", "5 redirects"),
        ("endless", "1 MiB"),
        ("vast", "1 MiB"),
        ("drip", "0.3 seconds"),
    ],
)
def test_a_fetch_is_bounded(server, monkeypatch, path, message):
    monkeypatch.setattr(image_urls, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(image_urls, "MAX_SECONDS", 0.3 if path == "drip" else 60)
    with pytest.raises(RequestError, match=message):
        read(ImageUrls(["127.0.0.1"]), f"{server.url}/{path}")


def test_a_fetch_uses_no_proxy_sends_no_password_and_unpacks_nothing(server, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setenv("http_proxy", server.url)  # Through it, the path would be a whole URL.
    monkeypatch.setenv("no_proxy", "")
    url = server.url.replace("//", "//user:swordfish@") + "/packed"
    assert read(ImageUrls(["127.0.0.1"]), url) == BODY
    assert server.paths == ["/packed"]
    assert "swordfish" not in str(server.headers[0])
    assert "Authorization" not in server.headers[0]
    assert "packed" not in caplog.text


def test_the_lookup_of_a_host_is_bounded_and_leads_nowhere_once_late(server, monkeypatch):
    entered, threads = threading.Event(), []

    def look_up(*arguments):
        threads.append(threading.current_thread())
        entered.set()
        server.release.wait(30)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", server.server_address)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(image_urls, "MAX_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"0\.05 seconds"):
        read(ImageUrls(["127.0.0.1"]), server.url)
    assert entered.wait(30)
    server.release.set()
    threads[0].join()
    assert server.paths == []


def test_a_prompts_downloads_share_their_time(server, monkeypatch):
    monkeypatch.setattr(image_urls, "MAX_SECONDS", 0.35)
    with pytest.raises(RequestError, match="seconds that a prompt's downloads have"):
        list(ImageUrls(["127.0.0.1"]).read_each([f"{server.url}/slow"] * 4))


def test_a_slow_host_delays_no_other_image(server, monkeypatch, tmp_path):
    async def main():
        folder = save_tiny_vlm(tmp_path, "idefics3")
        async with AsyncLLM(folder, allowed_media_domains=["127.0.0.1"]) as llm:
            held = llm.chat_prompt(question({"url": f"{server.url}/held"}))
            slow = asyncio.gather(*(llm.submit(held) for _ in range(5)), return_exceptions=True)
            try:
                async with asyncio.timeout(60):
                    while len(server.paths) < 4:
                        await asyncio.sleep(0.01)
                    chat = question({"url": data_url(noise(9, 9))})
                    stream = await llm.submit(llm.chat_prompt(chat))
            finally:
                server.release.set()
            assert (await stream.result()).finished
            assert all("is not a JPEG" in str(error) for error in await slow)

    monkeypatch.setattr(image_urls, "MAX_SECONDS", 600)
    asyncio.run(main())


@pytest.mark.parametrize("host", ["https://example.test", "*.example.test", "example.test/images"])
def test_a_listed_host_must_be_one(host):
    with pytest.raises(EngineError, match="takes hosts alone"):
        ImageUrls([host])
