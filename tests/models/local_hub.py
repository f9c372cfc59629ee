"""A stand-in for the Hugging Face hub, which serves one model on the loopback interface."""

import functools
import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub
import pytest

from mage_jax.models import hub

NAME = "someone/model"


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}  # The contents of each file, by commit.
        self.refs = {}  # The commit of each branch and tag.
        self.failures = []  # The statuses with which to answer the next requests.
        self.refused = set()  # The files for which it answers 403.
        self.unlisted = {}  # The status for the listings, `tree` and `revision`, that it lacks.
        self.absent = {"X-Error-Code": "EntryNotFound"}  # The headers for a missing file.


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.failures:
            return self.answer(self.server.failures.pop(0))
        path = urllib.parse.urlparse(self.path).path.partition(f"{NAME}/")[2]
        kind, revision, *file = path.split("/") if path else ("revision", "main")
        if kind in self.server.unlisted:
            return self.answer(self.server.unlisted[kind])
        commit = self.server.refs.get(revision, revision)
        if commit not in self.server.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit]
        hashes = {name: hashlib.sha1(contents).hexdigest() for name, contents in files.items()}
        if kind == "resolve" and file[0] in self.server.refused:
            return self.answer(403)
        if kind == "resolve" and file[0] not in files:
            return self.answer(404, headers=self.server.absent)
        if kind == "resolve":
            headers = {"X-Repo-Commit": commit, "ETag": hashes[file[0]]}
            return self.answer(200, files[file[0]], headers)
        listing = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        if kind == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]}
                for name in files
            ]
        return self.answer(200, json.dumps(listing).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    """Points downloads at a new `Server` and an empty cache, with two tries more and no waits."""
    with Server() as server:
        where = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        for name in ("snapshot_download", "hf_hub_download"):
            download = getattr(huggingface_hub, name)
            download = functools.partial(download, cache_dir=tmp_path / "hub", **where)
            monkeypatch.setattr(huggingface_hub, name, download)
        api = huggingface_hub.HfApi(**where)
        monkeypatch.setattr(huggingface_hub, "list_repo_tree", api.list_repo_tree)
        monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
