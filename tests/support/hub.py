"""A hub of ours, for the hub's own client."""

import json
import re
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_STATUSES = {"GatedRepo": 403}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # By repo, oldest first: each commit's files.
        self.errors = {}  # By file name.
        self.asked = []  # The paths of all requests.
        self.sent = []  # The names of the files whose bytes were asked for.
        self.send = lambda name, body, write: write(body)

    def publish(self, repo, folder=None, files=None):
        """Make a commit of a folder's files and of others, and return its hash."""
        found = {file.name: file.read_bytes() for file in folder.iterdir()} if folder else {}
        commits = self.commits.setdefault(repo, {})
        commit = sha1(f"{repo} {len(commits)}".encode()).hexdigest()
        commits[commit] = found | (files or {})
        return commit

    def handle_error(self, *_):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"
        repo, kind, revision, name = re.fullmatch(pattern, urlsplit(self.path).path).groups("")
        name, commits = unquote(name), self.server.commits.get(repo, {})
        commit = next(reversed(commits), "") if revision in ("main", "") else revision
        files, error = commits.get(commit, {}), self.server.errors.get(name)
        if commit not in commits:
            body, error = b"", "RevisionNotFound" if commits else "RepoNotFound"
        elif kind == "tree":
            listed = [{"path": n, "size": len(b), "oid": _digest(b)} for n, b in files.items()]
            body = json.dumps([{"type": "file"} | each for each in listed]).encode()
        elif kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
        else:
            body, error = files.get(name, b""), error if name in files else "EntryNotFound"
        self.send_response(_STATUSES.get(error, 404) if error else 200)
        if error:
            self.send_header("X-Error-Code", error)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", _digest(body))
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return name, body

    def do_GET(self):
        name, body = self.do_HEAD()
        self.server.sent += [name] if name else []
        self.server.send(name, body, self.wfile.write)

    def log_message(self, *_):
        pass


def _digest(body):
    return sha1(body).hexdigest()


@contextmanager
def local_hub(folder, monkeypatch):
    """Point this process and its children at a new hub, with an empty cache under `folder`."""
    with Hub() as server:
        url, cache = f"http://127.0.0.1:{server.server_port}", str(folder / "cache")
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        constants = {"ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": False}
        for name, value in (constants | {"HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
        environment = {"HF_ENDPOINT": url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}
        for name, value in (environment | {"HF_HOME": str(folder)}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
