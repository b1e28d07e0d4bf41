"""A Hugging Face hub on loopback, with one repository."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "someone/tiny"
DROP = "drop"  # a fault: the connection closes with no reply


class ModelHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs, self.requests = {}, {}, []
        self.faults = []  # for the next requests: DROP, a status and headers, or None for a sound reply

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, folder, *refs):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit] = files
        self.refs |= dict.fromkeys([commit, *refs], commit)
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        asked = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not asked:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        hub.requests.append(path)
        if fault := hub.faults and hub.faults.pop(0):
            return None if fault == DROP else self._reply(*fault)
        kind, revision, file = asked.groups()
        if not (commit := hub.refs.get(revision or "main")):
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if kind == "resolve" and file not in files:
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if kind == "resolve":
            return self._reply(200, {"X-Repo-Commit": commit, "ETag": _id(files[file])}, files[file])
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": _id(data)}
            for name, data in files.items()
        ]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._reply(200, {}, json.dumps(tree if kind == "tree" else info).encode())

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _id(data):
    return hashlib.sha1(data).hexdigest()
