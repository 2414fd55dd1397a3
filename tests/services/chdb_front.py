"""For tests only: ClickHouse's HTTP interface in front of chDB, so that many processes share one engine.

It covers what clickhouse-connect sends, and keeps a server's default limit on the size of a parameter.
The engine enforces each user's grants, but all users share one password. There are no sessions, and each
result is built whole before it is sent.

    CHDB_PASSWORD=... python chdb_front.py FOLDER PORT [TLS_PORT CERTIFICATE KEY]
"""

import gzip
import os
import re
import ssl
import sys
import tempfile
import threading
import zlib
from base64 import b64decode
from email.parser import BytesParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import chdb
import lz4.frame
import zstandard
from clickhouse_connect.driver._backend.chdb_backend import CHDB_TRANSPORT_SETTINGS
from clickhouse_connect.driver.binding import format_str, quote_identifier

MAX_FIELD_BYTES = 128 << 10  # http_max_field_value_size
NOT_SETTINGS = CHDB_TRANSPORT_SETTINGS | {"query", "user", "password", "default_format"}
INSERT = re.compile(rb"\s*(INSERT\s+INTO\s.*?)\sFORMAT\s+(\w+)[ \t]*\n?", re.IGNORECASE | re.DOTALL)
CONFIG = """<clickhouse>
  <access_control_path>{access}</access_control_path>
  <access_control_improvements><allow_impersonate_user>1</allow_impersonate_user></access_control_improvements>
  <users_config>{config}</users_config>
  <profiles><default/></profiles>
  <users><default><password/><profile>default</profile><access_management>1</access_management></default></users>
</clickhouse>"""
READERS = {
    "gzip": lambda source: gzip.GzipFile(fileobj=source),
    "lz4": lz4.frame.open,
    "zstd": lambda source: zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True),
    "deflate": lambda source: BytesIO(zlib.decompress(source.read())),
}


def execute(folder, user, statement, fields):
    parameters = {name[6:]: value for name, value in fields.items() if name.startswith("param_")}
    settings = [
        f"{quote_identifier(name)} = {format_str(value)}"
        for name, value in fields.items()
        if name not in NOT_SETTINGS and not name.startswith("param_")
    ]
    connection = chdb.connect(folder)
    try:
        if user != "default":
            connection.query(f"EXECUTE AS {quote_identifier(user)}")
        if "database" in fields:
            connection.query(f"USE {quote_identifier(fields['database'])}")
        if settings:
            connection.query(f"SET {', '.join(settings)}")
        insert = INSERT.match(statement)
        if not insert or insert.end() == len(statement):
            output = fields.get("default_format", "TabSeparated")
            return connection.query(statement, output, params=parameters).bytes()
        with tempfile.NamedTemporaryFile() as rows:
            rows.write(statement[insert.end() :])
            rows.flush()
            target, form = insert[1].decode(), insert[2].decode()
            connection.query(f"{target} FROM INFILE '{rows.name}' FORMAT {form}", params=parameters)
        return b""
    finally:
        connection.close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        url = urlsplit(self.path)
        fields, body = dict(parse_qsl(url.query, keep_blank_values=True)), self.read_body()
        if url.path == "/ping":
            return self.answer(200, b"Ok.\n")
        user, password = self.credentials(fields)
        if password != os.environ["CHDB_PASSWORD"]:
            return self.fail(403, "Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)")
        if self.headers.get_content_type() == "multipart/form-data":
            form = BytesParser().parsebytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
            )
            for part in form.get_payload():
                name = part.get_param("name", header="Content-Disposition")
                fields[name] = part.get_payload(decode=True).decode()
            body = b""
        if any(len(value.encode()) > MAX_FIELD_BYTES for value in fields.values()):
            return self.fail(500, "Code: 1000. HTML Form Exception: Field value too long")
        statement = b"\n".join(filter(None, [fields.get("query", "").encode(), body]))
        try:
            result = execute(self.server.folder, user, statement, fields)
        except RuntimeError as error:
            return self.fail(500, str(error))
        return self.answer(200, result)

    do_GET = do_POST

    def credentials(self, fields):
        if basic := self.headers.get("Authorization"):
            return tuple(b64decode(basic.removeprefix("Basic ")).decode().split(":", 1))
        user = self.headers.get("X-ClickHouse-User", fields.get("user", "default"))
        return user, self.headers.get("X-ClickHouse-Key", fields.get("password", ""))

    def read_body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size))
                self.rfile.readline()
            self.rfile.readline()
            body = b"".join(chunks)
        else:
            size = int(self.headers.get("Content-Length", 0))
            body = self.rfile.read(size)
            if len(body) < size:
                raise ConnectionError("the client went away in the middle of its request")
        encoding = self.headers.get("Content-Encoding")
        return READERS[encoding](BytesIO(body)).read() if encoding else body

    def fail(self, status, message):
        code = re.search(r"Code: (\d+)", message)
        self.answer(status, message.encode(), {"X-ClickHouse-Exception-Code": code[1] if code else "1001"})

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def listen(folder, port):
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    server.socket.listen(128)
    server.folder = folder
    return server


def configured(folder):
    """A connection string for an engine that keeps users and grants, as a server does."""
    config = folder.with_suffix(".xml")
    config.write_text(CONFIG.format(config=config, access=folder.with_suffix(".access")))
    return f"{folder}?config-file={config}"


def main(folder, port, tls_port=None, certificate=None, key=None):
    folder = configured(Path(folder))
    engine = chdb.connect(folder)  # held, so that the engine outlives each request's connection
    if tls_port:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        secure = listen(folder, tls_port)
        secure.socket = context.wrap_socket(secure.socket, server_side=True)
        threading.Thread(target=secure.serve_forever, daemon=True).start()
    listen(folder, port).serve_forever()
    engine.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
