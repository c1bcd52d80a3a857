import os

import pytest
import torch
from helpers import byte_tokenizer, write_jsonl
from hypothesis import settings

from minirlhf.exact import ExactTask
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.tokenizer.new import letter_tokenizer

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# The models are tiny, and test processes run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch):
    """No network but in tests marked `hub`."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a random GPT-2 with a byte-level tokenizer."""
    folder = tmp_path_factory.mktemp("tiny")
    write_new_model(folder, byte_tokenizer(), layers=2, width=32, heads=2, context=256, std=0.1)
    return folder


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """Rows of uneven length that every trainer can read."""
    rows = [
        {
            "prompt": f"Q{n} " + "so " * (n % 4),
            "chosen": "good " * (1 + n % 3),
            "rejected": f"bad {n}",
        }
        for n in range(10)
    ]
    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", rows)


@pytest.fixture(scope="session")
def exact_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exact")
    ExactTask.write(folder)
    return folder


@pytest.fixture
def letters(tmp_path):
    return write_jsonl(tmp_path / "letters.jsonl", [{"prompt": "a"}, {"prompt": "bc"}])


@pytest.fixture
def fragile(tmp_path):
    """The flags of a PPO run that a bad reward can make collapse."""
    write_new_model(
        tmp_path / "m", letter_tokenizer("abcdefghijkl"), layers=1, width=16, heads=1, context=32
    )
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": x + y} for x in "abcdef" for y in "ghijkl"]
    )
    flags = {"model": tmp_path / "m", "data": data, "out": tmp_path / "run", "max_new_tokens": 12}
    return flags | {
        "steps": 60,
        "batch_size": 32,
        "lr": 1e-2,
        "eval_fraction": 0.2,
        "eval_every": 2,
    }
