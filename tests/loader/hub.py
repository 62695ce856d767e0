"""A small hub on loopback, which speaks as much of the protocol as a download needs."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Hub(ThreadingHTTPServer):
    """Has the repositories `demo/open`, `demo/private` and `demo/gated`, with the same files."""

    TOKEN = "made-up"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.sent = {}, {}, []
        self.before_sending = lambda file: None
        self.failure = None

    def commit(self, files, branch="main"):
        name = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[name], self.branches[branch] = files, name
        return name

    def handle_error(self, *_):
        """A client may leave at any time."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        _, _, repository, _, revision, file = map(unquote, self.path.split("/", 5))
        commit = hub.branches.get(revision, revision)
        signed_in = self.headers["Authorization"] == f"Bearer {hub.TOKEN}"
        if hub.failure:
            return self.answer(hub.failure)
        if repository == "gated":
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if repository != "open" and not (repository == "private" and signed_in):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if (data := hub.commits[commit].get(file)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            hub.before_sending(file)
            hub.sent.append(file)
        self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}, data)

    do_GET = do_HEAD

    def answer(self, status, headers=(), data=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(data)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
