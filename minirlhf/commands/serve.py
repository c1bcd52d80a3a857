"""Serve a reward over HTTP, in the Open Inference Protocol's JSON form.

    minirlhf serve --reward runs/rm/model --port 8000

It prints the address to give as --reward. If MINIRLHF_REWARD_TOKEN is set, clients must send it as
a bearer token. On any address but loopback it must be set.
"""

import hmac
import json
import re
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from queue import SimpleQueue
from socket import AF_INET, AF_INET6
from typing import Any

from minirlhf import __version__
from minirlhf.common.console import UserError, say
from minirlhf.common.flags import flag, parse
from minirlhf.common.settings import RewardSettings
from minirlhf.data.fields import BadField, check_text
from minirlhf.data.messages import check_json, check_messages
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards import Reward, Sample
from minirlhf.rewards.http import MAX_BODY, TOKEN_VARIABLE, read_token
from minirlhf.tokenizer.messages import Conversation

MAX_BATCH = 256
MODEL = "/v2/models/reward"
PAGES: dict[str, Any] = {
    "/v2": {"name": "minirlhf", "version": __version__, "extensions": ["model_configuration"]},
    "/v2/health/live": {"live": True},
    "/v2/health/ready": {"ready": True},
    f"{MODEL}/ready": {"name": "reward", "ready": True},
    f"{MODEL}/config": {"name": "reward", "max_batch_size": MAX_BATCH},
    MODEL: {
        "name": "reward",
        "platform": "minirlhf",
        "inputs": [
            {"name": n, "datatype": "BYTES", "shape": [-1, 1]} for n in ("prompt", "response")
        ],
        "outputs": [{"name": "reward", "datatype": "FP64", "shape": [-1, 1]}],
    },
}


@dataclass(kw_only=True)
class Config(RewardSettings):
    host: str = flag("127.0.0.1", "the address to listen on")
    port: int = flag(8000, "0 takes any that is free", at_least=0, at_most=65535)


class BadRequest(Exception):
    """Raised with a status and a message."""


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    reward: Reward

    def __init__(self, host: str, port: int) -> None:
        self.token = read_token()
        if not self.token and not is_loopback(host):
            raise UserError(f"--host {host} is open to other machines: set {TOKEN_VARIABLE}")
        self.jobs: SimpleQueue[tuple[list[Sample], Future[list[float]]] | None] = SimpleQueue()
        self.address_family = AF_INET6 if ":" in host else AF_INET
        try:
            super().__init__((host, port), Handler)
        except OSError as error:
            raise UserError(f"can't listen on {host} port {port}: {error}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}{MODEL}"

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        """Other threads read requests, and this one scores them, one at a time.

        One already uses every core, and a checker's `signal.alarm` works only in the main thread.
        """
        threading.Thread(target=super().serve_forever, args=(poll_interval,), daemon=True).start()
        for samples, result in iter(self.jobs.get, None):
            try:
                result.set_result(self.reward(samples).tolist())
            except Exception as error:
                result.set_exception(error)

    def shutdown(self) -> None:
        super().shutdown()
        self.jobs.put(None)

    def score(self, samples: list[Sample]) -> list[float]:
        result: Future[list[float]] = Future()
        self.jobs.put((samples, result))
        return result.result()

    def about(self) -> dict[str, Any]:
        """What our own client chooses its defaults by."""
        doubt = " ".join(scorer.doubt for scorer in self.reward.scorers).strip()
        return {"learned": self.reward.learned, "log_odds": self.reward.log_odds, "doubt": doubt}

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may leave at any time
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30  # seconds that a silent client may hold a thread

    def do_GET(self) -> None:
        try:
            status, content = 200, self._answer()
        except BadRequest as error:
            status, content = error.args[0], {"error": error.args[1]}
        except ConnectionError, TimeoutError:
            raise
        except Exception as error:  # the reward itself failed
            say(f"error: {error}")
            status, content = 500, {"error": str(error)}
        body = json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            if status != 200:
                self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""

    def _answer(self) -> Any:
        body = self._read_body()  # first: closing on unread data would lose our answer
        token, given = self.server.token, self.headers.get("Authorization", "")
        if token and not hmac.compare_digest(given.encode(), f"Bearer {token}".encode()):
            raise BadRequest(401, "a bearer token is needed, and this one is missing or wrong")
        # A web page can point a name of its own at loopback, and then read the answers.
        host = re.sub(r":\d+$", "", self.headers.get("Host", "localhost")).strip("[]")
        if not token and not is_loopback(host):
            raise BadRequest(403, "with no token, the server answers only to loopback names")
        path = self.path.partition("?")[0].rstrip("/").replace("/versions/1", "")
        if self.command == "GET" and path in PAGES:
            return PAGES[path] | ({"parameters": self.server.about()} if path == MODEL else {})
        if self.command != "POST" or path != f"{MODEL}/infer":
            raise BadRequest(404, f"GET {MODEL} for the model's inputs, and POST to {MODEL}/infer")
        if "Inference-Header-Content-Length" in self.headers:
            raise BadRequest(400, "binary tensors are not supported: send JSON (binary_data=False)")
        try:
            request = json.loads(body)
            samples = read_samples(request["inputs"])
        except BadField as error:
            raise BadRequest(400, str(error)) from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise BadRequest(400, f"not an inference request in JSON: {error!r:.200}") from None
        scores = self.server.score(samples)
        output = PAGES[MODEL]["outputs"][0] | {"shape": [len(scores), 1], "data": scores}
        return {"model_name": "reward", "outputs": [output]} | {
            k: request[k] for k in ["id"] if k in request
        }

    def _read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "0" if self.command == "GET" else "")
        if not (length.isascii() and length.isdigit() and len(length) < 20):
            raise BadRequest(411, "a Content-Length is needed")
        if int(length) > MAX_BODY:
            self.connection.settimeout(0.5)  # let a client that is still sending finish, briefly
            with suppress(OSError):
                for _ in range(min(int(length), 4 * MAX_BODY) // 2**16 + 1):
                    self.rfile.read(2**16)
            raise BadRequest(413, f"a request may have at most {MAX_BODY} bytes")
        return self.rfile.read(int(length))


def read_samples(inputs: Any) -> list[Sample]:
    """Inputs other than prompt, response and our client's own three are columns for a function."""
    given = {}
    for entry in inputs:
        if not isinstance(entry["data"], list):
            raise BadField(f"the data of {entry['name']!r} must be a list")
        given[entry["name"]] = [
            x[0] if isinstance(x, list) and len(x) == 1 else x for x in entry["data"]
        ]
        if entry["shape"] not in ([len(entry["data"])], [len(entry["data"]), 1]):
            raise BadField(f"{entry['name']!r} has {len(entry['data'])} items, unlike its shape")
    if not given.keys() >= {"prompt", "response"}:
        raise BadField(f"the inputs must include prompt and response, not only {list(given)}")
    if len(set(map(len, given.values()))) > 1 or not 0 < len(given["prompt"]) <= MAX_BATCH:
        raise BadField(f"all inputs need the same number of items, from 1 to {MAX_BATCH}")
    samples = []
    for values in zip(*given.values(), strict=True):
        columns = dict(zip(given, values, strict=True))
        prompt, response = (check_text(columns.pop(key), key) for key in ("prompt", "response"))
        whole, more = json.loads(columns.pop("row", "[null, {}]"))
        settings, turns = json.loads(columns.pop("chat", "[{}, null]"))
        settings, turns = (
            check_json(settings, "chat", dict),
            turns and check_messages(turns, "chat"),
        )
        whole = (
            Conversation(check_messages(whole, "row"), settings)
            if isinstance(whole, list)
            else prompt
        )
        continues, finished = map(bool, json.loads(columns.pop("marks", "[true, true]")))
        samples.append(Sample(whole, response, columns | more, continues, finished, turns))
    return samples


def main(argv: Sequence[str]) -> None:
    cfg = parse(Config, argv, __doc__, "minirlhf serve")
    with Server(cfg.host, cfg.port) as server:
        server.reward = Reward(cfg.reward, Loader(cfg), cfg)
        print(server.url, flush=True)
        server.serve_forever()
