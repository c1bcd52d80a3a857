"""JSON over HTTP to a reward server, in bounded time."""

import json
import os
import time
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from minirlhf.common.console import UserError

TOKEN_VARIABLE = "MINIRLHF_REWARD_TOKEN"
PAUSES = (0.5, 1, 2, 4)  # seconds before each retry
BUSY = (429, 502, 503, 504)
MAX_BODY = 16 * 2**20  # bytes in a request to our server, or in an answer from any


def read_token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"{TOKEN_VARIABLE} must be one line of ASCII")
    return token


class Refused(UserError):
    """The server answered, with a status that asking again won't change."""

    def __init__(self, message: str, http_status: int) -> None:
        super().__init__(message)
        self.http_status = http_status


class Endpoint:
    """Redirects are not followed, so the token goes only where the user said."""

    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout, self.token = url.rstrip("/"), timeout, read_token()
        try:
            self.parts = urlsplit(self.url)
            self.port = self.parts.port
            (self.parts.hostname or "").encode("idna"), self.parts.path.encode("ascii")
        except ValueError as error:
            raise UserError(f"the reward server's address is malformed: {error}") from None
        if (
            "@" in self.parts.netloc or self.parts.query or self.parts.fragment
        ):  # the address is logged and saved
            raise UserError(f"keep secrets out of the reward's address: set {TOKEN_VARIABLE}")

    def ask(self, path: str = "", body: Any = None) -> dict[str, Any]:
        """GET or, with a body, POST. A busy or unreachable server is tried again a few times.

        Returns the answer's JSON, with any raw tensor that follows it as "binary".
        """
        for pause in (*PAUSES, None):
            try:
                status, answer, binary = self._exchange(path, body)
            except TimeoutError:
                problem = f"gave no answer in {self.timeout:g} s (see --reward-timeout)"
                break
            except (OSError, HTTPException) as error:
                problem = f"can't be reached: {error!r}"
            else:
                if status == 200:
                    return self._parse(path, answer) | {"binary": binary}
                problem = f"answered {status}: {self._quote(answer)}"
                if status not in BUSY:
                    mend = f" Is {TOKEN_VARIABLE} set rightly?" * (status in (401, 403))
                    raise Refused(f"the reward server {self.url}{path} {problem}.{mend}", status)
            time.sleep(pause or 0)
        raise UserError(f"the reward server {self.url}{path} {problem}")

    def _exchange(self, path: str, body: Any) -> tuple[int, bytes, bytes]:
        kind = HTTPSConnection if self.parts.scheme == "https" else HTTPConnection
        connection = kind(self.parts.hostname or "", self.port, timeout=self.timeout)
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        data = None if body is None else json.dumps(body, default=str).encode()
        deadline, answer = time.monotonic() + self.timeout, bytearray()
        try:
            connection.request("POST" if data else "GET", self.parts.path + path, data, headers)
            with connection.getresponse() as response:
                while len(answer) <= MAX_BODY and (piece := response.read1(2**16)):
                    answer += piece
                    if time.monotonic() > deadline:  # a trickle would never time the socket out
                        raise TimeoutError
                end = response.getheader("Inference-Header-Content-Length", "")
                cut = int(end) if end.isdecimal() else len(answer)
                return response.status, bytes(answer[:cut]), bytes(answer[cut:])
        finally:
            connection.close()

    def _parse(self, path: str, answer: bytes) -> dict[str, Any]:
        try:
            if isinstance(content := json.loads(answer), dict):
                return content
        except ValueError, RecursionError:
            pass
        raise UserError(
            f"the reward server {self.url}{path} did not answer with a JSON object: "
            + self._quote(answer)
        )

    def _quote(self, answer: bytes) -> str:
        text = answer.decode(errors="replace")
        return " ".join((text.replace(self.token, "[token]") if self.token else text).split())[:200]
