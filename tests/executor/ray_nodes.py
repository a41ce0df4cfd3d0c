"""Two Ray nodes and servers on them. `test_ray.py` runs it in new network and PID namespaces, so
nothing in it can reach another host, and nothing outlives it."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from tests.support.server import serve, wait_for

HEAD, OTHER = "198.51.100.1", "198.51.100.2"  # Reserved for documentation.
RAY = [sys.executable, "-m", "ray.scripts.scripts", "start", "--num-cpus=1", "--num-gpus=0"]
RAY += ["--disable-usage-stats", "--object-store-memory=80000000"]
TIMEOUT = 30  # --worker-timeout
PATIENCE = 20 * TIMEOUT
TOKENS = 100


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def network_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def join_a_second_namespace():
    """Returns the words that run a command in it."""
    holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"]).pid
    wait_for(lambda: network_of(holder) != network_of("self"))
    there = ["nsenter", f"--target={holder}", "--net"]
    run(*f"ip link add head type veth peer name other netns {holder}".split())
    for inside, link, address in (([], "head", HEAD), (there, "other", OTHER)):
        run(*inside, "ip", "address", "add", f"{address}/30", "dev", link)
        for each in ("lo", link):
            run(*inside, "ip", "link", "set", each, "up")
        routes = json.loads(run(*inside, "ip", "-json", "route"))
        assert [route["dst"] for route in routes] == ["198.51.100.0/30"]
    return there


def keep_node_running(there):
    """As systemd would: Ray ends a node that its head has given up."""
    command = [*there, *RAY, "--block", f"--address={HEAD}:6379", f"--node-ip-address={OTHER}"]
    while True:
        subprocess.run(command, stdout=sys.stderr)


@contextmanager
def link_cut():
    """Frames are sent to nobody, so no socket gets an error: as when a switch fails."""
    entry = f"{OTHER} dev head".split()
    run("ip", "neighbour", "replace", *entry, "lladdr", "02:00:00:00:00:01", "nud", "permanent")
    yield
    run("ip", "neighbour", "delete", *entry)


def ranks():
    processes = psutil.process_iter(["cmdline"])
    return [p for p in processes if "engine.executor.worker_process" in (p.info["cmdline"] or ())]


@contextmanager
def served(model, way):
    flags = f"--distributed-executor-backend=ray --{way}-parallel-size=2 --dtype=float32"
    flags += f" --cpu-threads=1 --max-model-len=512 --worker-timeout={TIMEOUT}"
    flags += ' --served-model-name=m --no-disk-cache --speculative-config={"method":"none"}'
    with serve(model, *flags.split(), env={"RAY_ADDRESS": f"{HEAD}:6379"}) as server:
        server.http.timeout = PATIENCE
        try:
            assert len({network_of(rank.pid) for rank in ranks()}) == 2
            yield server
        finally:
            print(server.log, file=sys.stderr)
    wait_for(lambda: not ranks(), 90)  # The server has had kill -9.


def post(server, prompt, tokens=8, **more):
    body = {"model": "m", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    return server.http.post("/v1/completions", json=body | {"ignore_eos": True} | more)


def text(server, prompt, tokens=8):
    return post(server, prompt, tokens).raise_for_status().json()["choices"][0]["text"]


def in_mid_request(server, pool, prompt):
    """A plain request and a stream, both being answered."""
    replies = [pool.submit(post, server, prompt, TOKENS, stream=each) for each in (False, True)]
    wait_for(lambda: server.metrics()["engine_num_requests_running"] == 2)
    return replies


def health(server):
    return server.http.get("/health").status_code


def a_short_cut_is_a_pause(server, pool, prompt):
    expected = text(server, prompt, TOKENS)
    plain, stream = in_mid_request(server, pool, prompt)
    with link_cut():
        time.sleep(5)  # Too short for Ray to give the node up.
        assert not plain.done()
    assert plain.result().json()["choices"][0]["text"] == expected
    chunks = [json.loads(x[6:]) for x in stream.result().text.splitlines() if x[:7] == "data: {"]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def a_long_cut_fails_requests_until_it_ends(server, pool, prompt):
    plain, stream = in_mid_request(server, pool, prompt)
    with link_cut():
        assert plain.result().status_code == 503
        assert "cannot be reached" in plain.result().json()["error"]["message"]
        assert '"engine_stopped"' in stream.result().text
        wait_for(lambda: not ranks(), PATIENCE)  # Ray has given the node up, and it has ended.
        assert (post(server, prompt).status_code, health(server)) == (503, 503)
    wait_for(lambda: health(server) == 200, PATIENCE)
    assert server.is_idle()


def copies_keep_their_prefixes_and_one_serves_alone(server, pool):
    prompts = [[first] * 100 for first in (11, 12)]
    list(pool.map(lambda prompt: text(server, prompt, TOKENS), prompts))  # One on each copy.
    for prompt in prompts * 2:
        assert post(server, prompt).json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    with link_cut():
        wait_for(lambda: "will serve again" in server.log, PATIENCE)
        assert [post(server, prompt).status_code for prompt in prompts] == [200, 200]
        assert health(server) == 200
    wait_for(lambda: server.metrics()["engine_worker_restarts_total"] == 1, PATIENCE)


def main(model, prompt):
    assert os.getpid() == 1
    assert not run("ip", "route"), "this must not run where there is a network"
    there = join_a_second_namespace()
    head = ["--head", "--port=6379", "--include-dashboard=false", f"--node-ip-address={HEAD}"]
    subprocess.run([*RAY, *head], check=True, stdout=sys.stderr)
    threading.Thread(target=keep_node_running, args=[there], daemon=True).start()

    texts, pool = [], ThreadPoolExecutor(2)
    with served(model, "pipeline") as server:
        texts.append(text(server, prompt))
        a_short_cut_is_a_pause(server, pool, prompt)
        ranks()[-1].kill()
        texts.append(text(server, prompt))
    with served(model, "tensor") as server:
        texts.append(text(server, prompt))
        a_long_cut_fails_requests_until_it_ends(server, pool, prompt)
        texts.append(text(server, prompt))
        assert len({network_of(rank.pid) for rank in ranks()}) == len(ranks()) == 2
    with served(model, "data") as server:
        copies_keep_their_prefixes_and_one_serves_alone(server, pool)
        texts.append(text(server, prompt))
    print(json.dumps(texts))


if __name__ == "__main__":
    main(*sys.argv[1:])
