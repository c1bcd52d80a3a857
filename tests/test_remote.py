"""The client against mock servers, and against our own server. All are on loopback."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from helpers import (
    CHATML,
    ROOT,
    byte_tokenizer,
    edit_json,
    failure,
    largest_difference,
    read_jsonl,
    reward_function,
    reward_model,
    tool,
    train,
    train_watched,
    weights,
)
from safetensors.torch import save_file
from torch.testing import assert_close

from minirlhf.batch import Row, pack
from minirlhf.commands import main
from minirlhf.commands.serve import MODEL, Server
from minirlhf.common.console import UserError
from minirlhf.common.settings import RewardSettings, Settings
from minirlhf.pretrained import load_model
from minirlhf.pretrained.loader import Loader
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.rewards import Reward, Sample, http
from minirlhf.tokenizer.messages import Conversation
from minirlhf.tokenizer.new import EOS

LOADER = Loader(Settings(device="cpu", precision="fp32"))
SAMPLES = [Sample("a", ""), Sample("naïve", " 茶"), Sample("long " * 200, "end"), Sample("", "b")]


@pytest.fixture
def running(monkeypatch):
    monkeypatch.setattr(http, "PAUSES", (0.01,) * 4)
    servers = []

    def run(server):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return server

    yield run
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def mock(running):
    """Serves `answer(path, body) -> (status, JSON or bytes)`, and returns the address."""

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, content = answer(self.path, json.loads(body or "null"))
                if not isinstance(content, bytes):
                    content = json.dumps(content).encode()
                with suppress(ConnectionError):
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(content)

            do_POST = do_GET

            def log_message(self, *args):
                pass

        server = running(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        return f"http://127.0.0.1:{server.server_port}"

    return start


@pytest.fixture
def serve(running):
    def start(spec):
        server = Server("127.0.0.1", 0)
        server.reward = Reward(spec, LOADER)
        return running(server)

    return start


def lengths(path, body):
    return 200, {"rewards": [len(text) for text in body["query"]]}


def triton(inputs, score, most=3):
    """A model with these (name, datatype, shape) inputs, which enforces its batch limit."""

    def answer(path, body):
        if path.endswith("/config"):
            return 200, {"max_batch_size": most}
        if body is None:
            described = [dict(zip(("name", "datatype", "shape"), i, strict=True)) for i in inputs]
            return 200, {"inputs": described, "outputs": [{"name": "other"}, {"name": "rewards"}]}
        sent = body["inputs"]
        assert [(x["name"], x["datatype"], len(x["shape"])) for x in sent] == [
            (n, t, len(s)) for n, t, s in inputs
        ]
        if sent[0]["shape"][0] > most:
            return 400, {"error": f"batch-size must be <= {most}"}
        return 200, {"outputs": [{"name": "rewards", "data": score(*sent)}]}

    return answer


def test_strings_are_sent_as_the_metadata_asks_in_batches_that_it_allows(mock):
    def two(prompts, responses):
        return [len(p) + len(r) for p, r in zip(prompts["data"], responses["data"], strict=True)]

    servers = [
        triton([("prompt", "BYTES", [-1, 1]), ("response", "BYTES", [-1, 1])], two),
        triton([("TEXT", "BYTES", [-1])], lambda texts: list(map(len, texts["data"]))),
    ]
    for answer in servers:
        assert Reward(mock(answer) + "/v2/models/m", LOADER)(SAMPLES).tolist() == [1, 7, 1003, 1]


@pytest.mark.parametrize("masked", [False, True])
def test_ids_sent_to_a_server_score_as_they_do_here(mock, tiny, tmp_path, masked):
    folder = str(reward_model(tiny, tmp_path / "rm"))
    model = load_model(folder, "scores")

    def score(ids, mask=None):
        lines = torch.tensor(ids["data"]).view(ids["shape"]).tolist()
        if masked:
            ends = torch.tensor(mask["data"]).view(mask["shape"]).sum(-1).tolist()
        else:  # as trlx's servers do: at the first EOS
            ends = [line.index(0, 1) + 1 for line in lines]
        rows = [Row(line[:1], [line[1:end]]) for line, end in zip(lines, ends, strict=True)]
        return model.scores(pack(rows)).flatten().tolist()

    inputs = [(name, "INT32", [-1, -1]) for name in ["input_ids", "attention_mask"][: 1 + masked]]
    url = mock(triton(inputs, score)) + "/v2/models/m"
    with pytest.raises(UserError, match="--reward-tokenizer"):
        Reward(url, LOADER)
    remote = Reward(url, LOADER, RewardSettings(reward=[url], reward_tokenizer=folder))
    assert_close(remote(SAMPLES), Reward(folder, LOADER)(SAMPLES), atol=1e-5, rtol=0)


def test_a_server_that_wants_segments_gets_one_of_the_ids_shape(mock, tiny):
    def score(ids, types):
        assert types["shape"] == ids["shape"] and set(types["data"]) == {0}
        return [1.0] * ids["shape"][0]

    inputs = [(name, "INT64", [-1, -1]) for name in ("input_ids", "token_type_ids")]
    url = mock(triton(inputs, score)) + "/v2/models/m"
    reward = Reward(url, LOADER, RewardSettings(reward=[url], reward_tokenizer=str(tiny)))
    assert reward(SAMPLES).tolist() == [1] * len(SAMPLES)


def test_an_unknown_input_is_named_at_the_start(mock):
    with pytest.raises(UserError, match="wants the input 'pixels'"):
        Reward(mock(triton([("pixels", "FP32", [-1, 9])], None)) + "/v2/models/m", LOADER)


def test_openrlhf_gets_queries_prompts_and_labels(mock):
    bodies = []
    reward = Reward(mock(lambda p, b: bodies.append(b) or lengths(p, b)) + "/get_reward", LOADER)
    assert reward([Sample("1+1=", "2", {"label": 0})]).tolist() == [5]
    assert bodies[1:] == [{"query": ["1+1=2"], "prompts": ["1+1="], "labels": [0]}]


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_tried_again(mock, status):
    failures = [(status, {})] * 2
    url = mock(lambda path, body: failures.pop() if failures else lengths(path, body))
    assert Reward(url + "/get_reward", LOADER)(SAMPLES[:1]).tolist() == [1] and not failures


@pytest.mark.parametrize(
    ("broken", "named"),
    [
        (lambda: (400, {"error": "too long"}), "too long"),
        (lambda: (503, b"busy"), "503"),
        (lambda: (302, b""), "302"),
        (lambda: time.sleep(1) or (200, {}), "no answer in 0.5 s"),
        (lambda: (200, b"<html>Log in</html>"), "did not answer with a JSON object"),
        (lambda: (200, {"rewards": [float("nan")] * 4}), "NaN"),
        (lambda: (200, {"rewards": [1, None, 2, 3]}), "list of numbers"),
        (lambda: (200, {"rewards": [1, 2, 3]}), "3 scores for 4"),
    ],
)
def test_a_failing_server_stops_the_run_which_then_resumes(
    mock, tiny, pairs, tmp_path, capsys, broken, named
):
    out, healthy = tmp_path / "run", threading.Event()

    def answer(path, body):
        failing = (out / "checkpoint/state.pt").exists() and not healthy.is_set()
        return broken() if failing else lengths(path, body)

    flags = {"model": tiny, "data": pairs, "reward": mock(answer) + "/get_reward", "save_every": 1}
    assert named in failure(capsys, train, "ppo", **flags, out=out, reward_timeout=0.5)
    assert len(read_jsonl(out / "metrics.jsonl")) == 1
    healthy.set()
    train("ppo", **flags, out=out, resume=True)
    train("ppo", **flags, out=tmp_path / "whole")
    assert largest_difference(out / "model", tmp_path / "whole/model") == 0


def test_the_passes_run_while_the_server_works(mock, tiny, pairs, tmp_path):
    """In a step, the server answers only once the policy has begun a pass."""
    passed, waited = threading.Event(), []

    def answer(path, body):
        if len(body["query"]) == 4:
            waited.append(passed.wait(5))
        return lengths(path, body)

    def watch(optimizer):
        optimizer.models[0].register_forward_pre_hook(lambda *_: passed.set())

    job = {"model": tiny, "data": pairs, "out": tmp_path, "reward": mock(answer) + "/get_reward"}
    train_watched("ppo", lambda run: passed.clear(), watch, **job)
    assert waited == [True, True]


def test_the_token_is_sent_and_never_shown_or_saved(
    serve, mock, tiny, pairs, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv(http.TOKEN_VARIABLE, "s3cret")
    url, flags = serve(reward_function("vowels")).url, {"model": tiny, "data": pairs}
    train("ppo", **flags, out=tmp_path / "run", reward=url)
    assert not any(
        b"s3cret" in p.read_bytes() for p in (tmp_path / "run").rglob("*") if p.is_file()
    )
    for leaky in (mock(lambda *_: (401, b"s3cret is wrong")), url.replace("//", "//:s3cret@")):
        assert "s3cret" not in failure(
            capsys, train, "ppo", **flags, out=tmp_path / "b", reward=leaky
        )
    monkeypatch.setenv(http.TOKEN_VARIABLE, "other")
    with pytest.raises(UserError, match="401"):
        Reward(url, LOADER)


def test_our_server_needs_a_token_off_loopback(capsys):
    words = ["serve", "--reward", reward_function("zero"), "--host", "0.0.0.0"]
    assert http.TOKEN_VARIABLE in failure(capsys, main, words)


def test_served_equals_local_for_sixteen_clients_at_once(serve, tiny, tmp_path):
    folder = str(reward_model(tiny, tmp_path / "rm"))
    url, chat = serve(folder).url, [{"role": "user", "content": "Tea?"}]
    call = {"type": "function", "function": {"name": "brew", "arguments": {}}}
    turns, tools = [{"role": "assistant", "tool_calls": [call]}], {"tools": [{"name": "brew"}]}
    called = Sample(Conversation(chat, tools), "", turns=turns)
    jobs = [[*SAMPLES, called, Sample(chat, "x" * n)] for n in range(16)]
    with ThreadPoolExecutor(16) as clients:
        remote = list(clients.map(lambda samples: Reward(url, LOADER)(samples), jobs))
    assert_close(remote, list(map(Reward(folder, LOADER), jobs)), atol=1e-5, rtol=0)


def test_a_served_function_gets_its_columns_in_any_size_of_batch(serve):
    samples = [Sample("", str(n % 2), {"answer": "1"}) for n in range(600)]
    assert (
        Reward(serve(reward_function("answer_column")).url, LOADER)(samples).tolist()
        == [0, 1] * 300
    )


def request(*data, shape=None):
    inputs = zip(("prompt", "response"), data, strict=False)
    entries = [
        {"name": n, "datatype": "BYTES", "shape": shape or [len(d)], "data": d} for n, d in inputs
    ]
    return json.dumps({"inputs": entries})


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/infer", request(["a"], ["b"]), {}, 200),
        ("/nothing", "{}", {}, 404),
        ("/infer", "<html>", {}, 400),
        ("/infer", "[]", {}, 400),
        ("/infer", "[" * 99999, {}, 400),
        ("/infer", request(["a"]), {}, 400),
        ("/infer", request(["a"], [7]), {}, 400),
        ("/infer", request(["a"], ["\ud800"]), {}, 400),
        ("/infer", request(["a"], ["b", "c"]), {}, 400),
        ("/infer", request(["a"], ["b " * 2**20]), {}, 400),
        ("/infer", request(["a"], ["b"], shape=[2, 1]), {}, 400),
        ("/infer", request(["a"] * 257, ["b"] * 257), {}, 400),
        ("/infer", "{}", {"Inference-Header-Content-Length": "2"}, 400),
        ("/infer", request(["a"], ["b"]), {"Host": "["}, 403),
        ("/infer", "{}", {"Content-Length": "-1"}, 411),
        ("/infer", " " * (http.MAX_BODY + 1), {}, 413),
        ("/infer", request(["a"], ["b"]), {"Host": "elsewhere.example"}, 403),
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_bad_request_gets_a_4xx_with_a_reason(serve, path, body, headers, status):
    connection = HTTPConnection(
        "127.0.0.1", serve(reward_function("vowels")).server_port, timeout=10
    )
    connection.request("POST", MODEL + path, body, headers)
    response = connection.getresponse()
    assert response.status == status
    assert ("error" in json.load(response)) == (status != 200)
    connection.close()


def test_several_rewards_add_up_and_are_each_logged(tiny, pairs, tmp_path, capsys):
    flags = {
        "reward": [reward_function("vowels"), reward_function("short")],
        "reward_weights": [2, -0.5],
    }
    lines = train("ppo", model=tiny, data=pairs, out=tmp_path / "run", **flags)
    lines += tool(capsys, "score", data=pairs, columns=["response=chosen", "rejected="], **flags)
    assert len(lines) == 12
    for line in lines:
        assert line["reward"] == pytest.approx(2 * line["reward_1"] - 0.5 * line["reward_2"])


def test_openrlhf_gets_the_models_own_format_if_its_tokenizer_is_named(mock, tiny):
    bodies = []
    url = mock(lambda path, body: bodies.append(body) or lengths(path, body)) + "/get_reward"
    reward = Reward(url, LOADER, RewardSettings(reward=[url], reward_tokenizer=str(tiny)))
    reward([Sample([{"role": "user", "content": "Tea?"}], "Yes")])
    assert bodies[-1]["query"] == ["\n\nHuman: Tea?\n\nAssistant: Yes<|endoftext|>"]


def test_a_batch_of_too_many_bytes_is_halved(mock):
    url = mock(lambda path, body: (413, b"") if len(body["query"]) > 1 else lengths(path, body))
    assert Reward(url + "/get_reward", LOADER)(SAMPLES).tolist() == [1, 7, 1003, 1]


def test_a_checker_may_refuse_the_probe_but_a_wrong_path_is_told_at_once(mock):
    url = mock(lambda path, body: lengths(path, body) if body["labels"][0] else (500, b""))
    assert Reward(url + "/get_reward", LOADER)([Sample("a", "b", {"answer": 1})]).tolist() == [2]
    with pytest.raises(UserError, match="404"):
        Reward(mock(lambda path, body: (404, b"")) + "/get_reward", LOADER)


def test_openrlhf_gets_the_eos_last_as_in_its_own_training(mock, tmp_path):
    tokenizer = byte_tokenizer([EOS, "<|im_start|>", "<|im_end|>"])
    write_new_model(tmp_path, tokenizer, layers=1, width=4, heads=1, context=256)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=CHATML, eos_token="<|im_end|>")
    bodies = []
    url = mock(lambda path, body: bodies.append(body) or lengths(path, body)) + "/get_reward"
    reward = Reward(url, LOADER, RewardSettings(reward=[url], reward_tokenizer=str(tmp_path)))
    reward([Sample([{"role": "user", "content": "Tea?"}], "Yes"), Sample("Tea?", " Yes\n")])
    assert bodies[-1]["query"] == [
        "<|im_start|>user\nTea?<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>",
        "Tea? Yes <|im_end|>",
    ]


def test_a_served_reward_knows_all_that_a_local_one_does(serve, tiny, tmp_path):
    (tmp_path / "r.py").write_text("def f(responses, finished):\n    return finished\n")
    samples = [Sample("a", "b"), Sample("a", "b", continues=False, finished=False)]
    for spec in (f"{reward_model(tiny, tmp_path / 'rm')}:pair", f"{tmp_path}/r.py:f"):
        local, remote = Reward(spec, LOADER), Reward(serve(spec).url, LOADER)
        assert_close(remote(samples), local(samples))
        assert remote.learned == local.learned == spec.endswith("pair")

    classifier = reward_model(tiny, tmp_path / "classifier")  # one that reads `Sample.text`
    head = weights(classifier)
    head["score.weight"] = torch.cat([head["score.weight"], -head["score.weight"]])
    save_file(head, classifier / "model.safetensors")
    edit_json(classifier / "config.json", id2label={"0": "good", "1": "bad"})
    local = Reward(f"{classifier}:good", LOADER)(samples)
    assert local[0] != local[1]
    assert_close(Reward(serve(f"{classifier}:good").url, LOADER)(samples), local)


def test_a_served_checker_may_use_an_alarm(tmp_path):
    (tmp_path / "r.py").write_text(
        "import signal, time\ndef f(responses):\n"
        "    try:\n        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)\n"
        "        signal.setitimer(signal.ITIMER_REAL, 0.01)\n        time.sleep(9)\n"
        "    except Exception as error:\n        return [isinstance(error, ZeroDivisionError)]\n"
    )
    line = [sys.executable, "-m", "minirlhf", "serve", "--reward", f"{tmp_path}/r.py:f", "--port=0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            assert Reward(server.stdout.readline().strip(), LOADER)(SAMPLES[:1]).tolist() == [1]
        finally:
            server.kill()


def test_a_run_whose_server_dies_goes_on_at_another_address(mock, tiny, pairs, tmp_path, capsys):
    answers = iter(range(5))  # the probe, the starting samples, and three steps
    dying = mock(lambda path, body: lengths(path, body) if next(answers, 9) < 9 else (500, {}))
    job, other = {"model": tiny, "data": pairs, "steps": 6}, mock(lengths) + "/get_reward"
    message = failure(capsys, train, "ppo", **job, reward=dying, out=tmp_path / "run")
    assert "Saved after step 3" in message
    main(["ppo", "--out", str(tmp_path / "run"), "--resume", "--reward", other])
    train("ppo", **job, reward=other, out=tmp_path / "whole")
    assert largest_difference(tmp_path / "run/model", tmp_path / "whole/model") == 0
