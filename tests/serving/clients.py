"""`mage-jax serve` in a process of its own, and ways to call it."""

import contextlib
import http.client
import json
import re
from urllib.parse import quote

from tests.commands import Process


class Server(Process):
    def __init__(self, run, memory, *flags, env=None):
        super().__init__(
            "serve", f"--workdir={run}", f"--memory={memory}", "--port=0", *flags, env=env
        )
        self.wait_until(lambda: re.search(r"Serving at .*\n", self.stderr()))
        self.port = int(re.search(r"Serving at .*:(\d+)\n", self.stderr())[1])

    def client(self, user=None, key="none"):
        import openai

        prefix = "" if user is None else f"/users/{quote(user)}"
        url = f"http://127.0.0.1:{self.port}{prefix}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0)

    def send(self, method, path, body=None, **headers):
        """The status and the JSON of the answer."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(
                method, path, data, {n.replace("_", "-"): x for n, x in headers.items()}
            )
            response = connection.getresponse()
            return response.status, json.load(response)

    def feedback(self, user, text):
        status, answer = self.send("POST", f"/users/{quote(user)}/feedback", {"feedback": text})
        assert status == 200, answer
        return answer["memory"]

    def memory(self, user):
        return self.send("GET", f"/users/{quote(user)}/memory")[1]["memory"]


def said(text):
    return [{"role": "user", "content": text}]
