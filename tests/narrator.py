"""A model behind --remote whose pace a test controls."""

import json
import threading
import time
from contextlib import contextmanager, suppress

from servers import Server, mock_server


class Narrator:
    def __init__(self):
        self.reading, self.ending, self.asked = threading.Event(), threading.Event(), []
        self.reset()

    def reset(self):
        """Clearing `reading` holds a reply before its first word; clearing `ending` makes it run on."""
        self.reading.set()
        self.ending.set()
        self.script = None
        self.asked.clear()

    def words(self, body):
        question = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        yield from self.script or [f"About {question.split()[-1]}:", " so", " it", " is."]
        number = 0
        while not self.ending.is_set():
            yield f" w{(number := number + 1)}" + "\n\n" * (number % 5 == 0)

    def respond(self, request):
        if request.command == "GET":
            return request.answer(200, {"data": [{"id": "narrator", "owned_by": "vllm"}]})
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        if not body.get("stream"):  # it is asked for a file's tokens
            return request.answer(404)
        self.asked.append(body)
        request.send_response(200)
        request.send_header("Content-Type", "text/event-stream")
        request.end_headers()

        def write(text, reason=None):
            choice = {"index": 0, "text": text, "delta": {"content": text}, "finish_reason": reason}
            request.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

        with suppress(OSError):  # the reply was stopped
            self.reading.wait(60)
            for word in self.words(body):
                write(word)
                time.sleep(0.03)
            write("", "stop")
            request.wfile.write(b"data: [DONE]\n\n")
        return None


@contextmanager
def narrated(folder, *flags):
    """A server, with its `narrator`."""
    narrator = Narrator()
    with (
        mock_server(lambda request: narrator.respond(request)) as url,
        Server(folder, "--remote", url, *flags) as server,
    ):
        server.narrator = narrator
        try:
            yield server
        finally:
            narrator.reset()
