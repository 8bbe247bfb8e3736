"""A stand-in for the Hugging Face hub, on the loopback address."""

import hashlib
import http.server
import json
import threading
from contextlib import contextmanager

COMMIT = "2" * 40
HANG_UP, NO_HEADERS, CUT_SHORT = "hang up", "no headers", "cut short"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, self.path.partition("?")[0]
        if path.startswith("/api/"):
            return self._list(path.removeprefix("/api/models/").partition("/tree/")[0])
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        fault = hub.faults.get(name)
        if fault == HANG_UP:
            return None
        if fault == NO_HEADERS:  # as a captive portal answers
            return self._answer(200, {}, b"<html>")
        if isinstance(fault, int):
            return self._answer(fault, {})
        if repository not in hub.repositories:
            return self._missing("Repo")
        if revision not in (hub.revision, COMMIT):
            return self._missing("Revision")
        content = hub.repositories[repository].get(name)
        if content is None:
            return self._missing("Entry")
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT}
        self._answer(200, headers, content)
        return content[:-1] if fault == CUT_SHORT else content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def _list(self, repository):
        files = self.server.repositories.get(repository)
        if self.server.is_mirror or files is None or "listing" in self.server.faults:
            return self._answer(self.server.faults.get("listing", 404), {})
        entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
        return self._answer(200, {}, json.dumps(entries).encode())

    def _missing(self, what):
        headers = {"X-Error-Code": f"{what}NotFound", "X-Repo-Commit": COMMIT}
        return self._answer(404, {} if self.server.is_mirror else headers)

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@contextmanager
def serving(repositories, revision="main", is_mirror=False):
    """`repositories` maps an id to its files' contents. A mirror gives bare 404s and no lists.

    The server's `faults` maps a file's name, or "listing", to a status or to one of the above.
    """
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.repositories, hub.revision, hub.is_mirror = repositories, revision, is_mirror
        hub.faults, hub.url = {}, f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
