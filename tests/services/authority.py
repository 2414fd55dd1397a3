"""An RFC 3161 time-stamp authority: `openssl ts -reply` behind a loopback HTTP server."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from services.certificates import CertificateAuthority, openssl

CONFIG = """\
[tsa]
default_tsa = authority
[authority]
serial = {serial}
signer_cert = {certificate}
signer_key = {key}
signer_digest = sha256
default_policy = 1.2.3.4.1
digests = sha256, sha384, sha512
ess_cert_id_alg = sha256
accuracy = secs:1
"""


class TimeStampAuthority:
    """A context manager with `url` and `ca`, the root's PEM file. Override `reply` to misbehave."""

    def __init__(self, folder):
        self.folder = folder
        root = CertificateAuthority(folder)
        self.ca = root.certificate
        self.certificate, key = root.issue("timestamps", ["extendedKeyUsage=critical,timeStamping"])
        serial = folder / "serial"
        serial.write_text("01\n")
        self.config = folder / "tsa.cnf"
        self.config.write_text(CONFIG.format(serial=serial, certificate=self.certificate, key=key))
        self.requests = 0

    def reply(self, query):
        """The DER response to a DER request."""
        (self.folder / "query.der").write_bytes(query)
        return openssl("ts", "-reply", "-config", self.config, "-queryfile", self.folder / "query.der")

    def __enter__(self):
        authority = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                authority.requests += 1
                reply = authority.reply(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.send_header("Content-Type", "application/timestamp-reply")
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *_):
                pass

        self._server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
