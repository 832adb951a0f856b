"""A service behind `lowmark relay`. It answers each order with its total: python3 service.py 8080"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Orders(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps connections alive

    def do_POST(self) -> None:
        body: bytes = self.rfile.read(int(self.headers["content-length"]))
        try:
            order: dict[str, int] = json.loads(body)
            status, answer = 200, json.dumps({"total": int(order["count"]) * int(order["cents"])}).encode()
        except (ValueError, KeyError, TypeError):
            status, answer = 422, b""  # it will never work, so it becomes a dead letter
        self.send_response(status)
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


ThreadingHTTPServer.request_queue_size = 1024  # the relay opens many connections at once
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Orders).serve_forever()
