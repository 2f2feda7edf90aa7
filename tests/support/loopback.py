"""An OpenAI-compatible server on loopback whose behaviour a test sets."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


def completion(content, finish="stop", **message):
    choice = {"index": 0, "finish_reason": finish}
    choice["message"] = {"role": "assistant", "content": content, **message}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    body = {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "usage": usage}
    return 200, {**body, "choices": [choice]}, {}


def failure(status, message, **headers):
    return status, {"error": {"message": message, "code": status}}, headers


def prompt_of(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else content[0]["text"]


class Server:
    """`respond(request)` returns a reply's text, or a status, a body and headers."""

    def __init__(self):
        self.respond = lambda request: "<answer>1</answer>"
        self.requests = []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                request |= {"_key": self.headers["Authorization"], "_time": time.monotonic()}
                request["_path"] = self.path
                request["_headers"] = {name.lower(): text for name, text in self.headers.items()}
                outer.requests.append(request)
                result = outer.respond(request)
                status, body, headers = completion(result) if isinstance(result, str) else result
                data = json.dumps(body).encode()
                headers = {
                    "Content-Type": "application/json",
                    "Content-Length": len(data),
                    **headers,
                }
                with suppress(ConnectionError):
                    self.send_response(status)
                    for name, value in headers.items():
                        self.send_header(name, str(value))
                    self.end_headers()
                    self.wfile.write(data)

            def log_message(self, *arguments):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 128

        self._http = Listener(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()


def is_up(client):
    try:
        return client.get("/health").is_success
    except httpx.ConnectError:
        return False
