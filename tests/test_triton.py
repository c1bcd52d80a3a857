"""Against NVIDIA's own server and client. They need an environment to themselves:

python3 -m venv ~/nvidia && ~/nvidia/bin/pip install nvidia-pytriton
TRITON_VENV=~/nvidia pytest tests/test_triton.py
"""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import largest_difference, reward_function, train

VENV = Path(os.environ.get("TRITON_VENV", "")).absolute()
pytestmark = pytest.mark.skipif("TRITON_VENV" not in os.environ, reason="set TRITON_VENV")

SERVER = """
import sys, numpy as np
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

@batch
def vowels(prompt, response):
    texts = [line[0].decode() for line in response]
    return {"reward": np.array([[sum(map(t.count, "aeiou")) + 0.01 * len(t)] for t in texts])}

@batch
def count(input_ids):
    return {"rewards": (input_ids != 0).sum(-1, keepdims=True).astype(np.float16)}

config = TritonConfig(
    http_address="127.0.0.1", http_port=int(sys.argv[1]), allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    strings = [Tensor(name=name, dtype=object, shape=(1,)) for name in ("prompt", "response")]
    score = [Tensor(name="reward", dtype=np.float64, shape=(1,))]
    triton.bind("vowels", vowels, strings, score, config=ModelConfig(max_batch_size=3))
    ids = [Tensor(name="input_ids", dtype=np.int32, shape=(-1,))]
    score = [Tensor(name="rewards", dtype=np.float16, shape=(1,))]
    triton.bind("count", count, ids, score, config=ModelConfig(max_batch_size=3))
    print("ready", flush=True)
    triton.serve()
"""

CLIENT = """
import json, sys, numpy as np, tritonclient.http as http
client = http.InferenceServerClient(sys.argv[1])
assert client.is_server_ready() and client.is_model_ready("reward")
inputs = []
wanted = client.get_model_metadata("reward")["inputs"]
for entry, texts in zip(wanted, (["a", "b"], ["tea", "naïve"])):
    inputs.append(http.InferInput(entry["name"], [2, 1], entry["datatype"]))
    inputs[-1].set_data_from_numpy(np.array(texts, dtype=object)[:, None], binary_data=False)
outputs = [http.InferRequestedOutput("reward", binary_data=False)]
scores = client.infer("reward", inputs, outputs=outputs).as_numpy("reward")
print(json.dumps(scores.ravel().tolist()))
"""


@pytest.fixture(scope="module")
def triton():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {
        "PATH": f"{VENV / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),  # for libpython
    }
    command = [VENV / "bin/python", "-c", SERVER, str(port)]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            assert "ready\n" in server.stdout
            yield f"http://127.0.0.1:{port}/v2/models"
        finally:
            os.killpg(server.pid, signal.SIGTERM)


def test_ppo_against_triton_equals_ppo_with_the_function_here(triton, tiny, pairs, tmp_path):
    for name, reward in (("remote", f"{triton}/vowels"), ("local", reward_function("vowels"))):
        train("ppo", model=tiny, data=pairs, out=tmp_path / name, reward=reward, steps=5, lr=1e-3)
    assert largest_difference(tmp_path / "remote/model", tmp_path / "local/model") < 1e-6


def test_triton_takes_our_ids_and_answers_in_fp16(triton, tiny, pairs, tmp_path):
    flags = {"reward": f"{triton}/count", "reward_tokenizer": tiny}
    assert train("ppo", model=tiny, data=pairs, out=tmp_path / "run", **flags)[0]["reward"] > 6


def test_tritonclient_against_our_server():
    command = [
        sys.executable,
        "-m",
        "minirlhf",
        "serve",
        "--port",
        "0",
        "--reward",
        reward_function("vowels"),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split("/")[2]
            scores = subprocess.check_output(
                [VENV / "bin/python", "-c", CLIENT, address], timeout=60
            )
        finally:
            server.terminate()
    assert json.loads(scores) == pytest.approx([2.03, 2.05])
