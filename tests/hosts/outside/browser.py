"""Run a JavaScript module in headless Chromium, on a page that is served from a folder."""

import json
import os
import queue
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from tempfile import TemporaryDirectory

_PAGE = """<!doctype html>
<script type="importmap">{"imports": {"@huggingface/transformers":
  "/node_modules/@huggingface/transformers/dist/transformers.min.js"}}</script>
<script type="module">
  const report = (body) => fetch("/", { method: "POST", body: JSON.stringify(body) });
  import("/main.js").then(
    (main) => report({ result: main.default }),
    (error) => report({ error: String(error) }),
  );
</script>
"""
_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # all must come from the folder
    "--enable-logging=stderr",
)
_PATIENCE_SECONDS = 600


class _Handler(SimpleHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()
        self.server.reports.put(json.loads(body))

    def log_message(self, *_):
        pass


def run_module(chromium, folder, code):
    """Returns the module's default export. `folder` must hold node_modules."""
    (folder / "index.html").write_text(_PAGE)
    (folder / "main.js").write_text(code)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder))
    server.reports = queue.Queue()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*_FLAGS, f"--user-data-dir={profile}"]
        if os.geteuid() == 0:  # Chromium does not start as root otherwise
            flags.append("--no-sandbox")
        address = f"http://127.0.0.1:{server.server_port}/"
        browser = subprocess.Popen([chromium, *flags, address])
        threading.Thread(
            target=lambda: server.reports.put({"error": f"Chromium exited with {browser.wait()}"})
        ).start()
        try:
            report = server.reports.get(timeout=_PATIENCE_SECONDS)
        finally:
            browser.terminate()
            browser.wait()
            server.shutdown()
    assert "error" not in report, report["error"]
    return report["result"]
