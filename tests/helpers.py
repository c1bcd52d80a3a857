import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tokenizers
import torch
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from minirlhf.batch import Row, pack
from minirlhf.commands import main
from minirlhf.common.errors import clear_errors
from minirlhf.common.flags import parse
from minirlhf.data.fields import Fields
from minirlhf.data.records import to_records
from minirlhf.pretrained import build, load_model, load_tokenizer, save_model
from minirlhf.pretrained.families import read_config
from minirlhf.pretrained.untrained import write_new_model
from minirlhf.run import Run
from minirlhf.tokenizer.new import EOS, letter_tokenizer

ROOT = Path(__file__).parent.parent
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
GPT2 = {"vocab_size": 300, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
# name -> config.json, in the older spelling where there are two
DECODERS = {
    "gpt2": GPT2 | {"model_type": "gpt2"},
    "gpt2-untied": GPT2 | {"model_type": "gpt2", "tie_word_embeddings": False, "n_inner": 40},
    "opt": SIZES | {"model_type": "opt", "ffn_dim": 48},
    "opt-350m": SIZES
    | {
        "model_type": "opt",
        "ffn_dim": 48,
        "word_embed_proj_dim": 16,
        "do_layer_norm_before": False,
    },
    "opt-no-bias": SIZES | {"model_type": "opt", "ffn_dim": 48, "enable_bias": False},
    "neox": SIZES | {"model_type": "gpt_neox", "intermediate_size": 48, "rotary_pct": 0.5},
    "neox-serial": SIZES
    | {
        "model_type": "gpt_neox",
        "intermediate_size": 48,
        "use_parallel_residual": False,
        "rotary_emb_base": 500,
    },
    "llama": LLAMA | {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 300.0},
    "llama-biases": LLAMA
    | {"model_type": "llama", "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "llama3": LLAMA | {"model_type": "llama", "rope_theta": 5000.0, "rope_scaling": LLAMA3_ROPE},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 4},
    "qwen2": LLAMA | {"model_type": "qwen2"} | WINDOWED,
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 16},
}


T5 = {"model_type": "t5", "vocab_size": 300, "d_model": 32, "d_kv": 4, "d_ff": 48, "num_heads": 4}
T5 |= {"num_layers": 2, "decoder_start_token_id": 3, "relative_attention_max_distance": 20}
ENCODER_DECODERS = {
    "t5": T5,
    "flan-t5": T5
    | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3},
}


# Lengths of a prompt and its responses: some share an attention call and some get several.
layouts = st.lists(st.lists(st.integers(1, 70), min_size=2, max_size=4), min_size=1, max_size=4)


def random_rows(layout):
    generator = torch.manual_seed(0)
    parts = [
        [torch.randint(300, (n,), generator=generator).tolist() for n in row] for row in layout
    ]
    return [Row(prompt, responses) for prompt, *responses in parts]


def length_mask(lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def random_model(name="gpt2", outputs=0, seed=0):
    source = dict((DECODERS | ENCODER_DECODERS)[name])
    return build(read_config(source, outputs)).initialize(seed, std=0.2)


def stored_model(name, folder, dtype=torch.float32):
    """A random model of that family as a folder, with a byte-level tokenizer."""
    folder.mkdir()
    tokenizer, model = byte_tokenizer(), random_model(name)
    if name in ENCODER_DECODERS:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            f"$A {EOS}", special_tokens=[(EOS, 0)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    model.config.source.update(bos_token_id=0, eos_token_id=0, pad_token_id=0)
    edit_json(folder / "config.json", **model.config.source)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    save_model(model, load_tokenizer(folder), folder)
    save_file(
        {key: w.to(dtype) for key, w in weights(folder).items()}, folder / "model.safetensors"
    )
    return folder


def byte_tokenizer(specials=(EOS,)):
    """Byte-level BPE with a few merges, among them some that join a space to a word."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=list(specials),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["a pear (none) good bad tea teapot"] * 2, trainer)
    return tokenizer


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def copy_model(source, folder, **config):
    shutil.copytree(source, folder)
    edit_json(folder / "config.json", **config)
    return folder


def reward_model(source, folder):
    """The language model in `source`, with a random score head."""
    model = load_model(source, "new score")
    model.score.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    save_model(model, load_tokenizer(source), folder)
    return folder


def fixed_policy(folder, logits, context=32):
    """A model whose logits for EOS, "a", "b" and "c" are these, whatever came before."""
    write_new_model(folder, letter_tokenizer("abc"), layers=1, width=4, heads=1, context=context)
    model = load_model(folder)
    model.final_norm.weight.data.zero_()
    model.final_norm.bias.data = torch.tensor(logits, dtype=torch.float32)
    model.embed.weight.data = torch.eye(4)
    save_model(model, load_tokenizer(folder), folder)
    return folder


def all_logits(model, ids):
    """[len(ids), vocabulary], for one sequence alone."""
    return model(pack([Row(ids)]), torch.arange(len(ids))) @ model.vocabulary_matrix().T


def to_record(row, need, chat=False):
    (record,) = to_records(Fields(row, ()), need, chat)
    return record


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights(folder):
    if (folder / "adapter_config.json").exists():  # merged with its base
        with tempfile.TemporaryDirectory() as merged:
            save_model(load_model(folder), load_tokenizer(folder), merged)
            return weights(Path(merged))
    return load_file(folder / "model.safetensors")


def largest_difference(a, b):
    a, b = weights(a), weights(b)
    assert a.keys() == b.keys()
    return max((a[key] - b[key]).abs().max().item() for key in a)


def reward_function(name):
    return f"{Path(__file__).parent / 'reward_functions.py'}:{name}"


def words(**flags):
    """Keyword arguments -> command-line words."""
    line = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            line.append(f"--{name}" if value else f"--no-{name}")
        else:
            line += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return line


def train_flags(command, **flags):
    defaults = {"precision": "fp32", "device": "cpu", "batch_size": 4, "eval_fraction": 0}
    if command in ("ppo", "grpo"):
        defaults |= {"reward": reward_function("vowels"), "max_new_tokens": 6}
    return words(**defaults | ({} if "epochs" in flags else {"steps": 2}) | flags)


def train(command, **flags):
    """Run a trainer in this process, and return the lines of its metrics.jsonl."""
    main([command, *train_flags(command, **flags)])
    return read_jsonl(flags["out"] / "metrics.jsonl")


def train_watched(command, in_step=lambda run: None, at_start=lambda optimizer: None, **flags):
    """Run a trainer from Python, and call `in_step` as each step begins."""

    class Watched(Run):
        def begin(self, data, optimizer, *rest, **state):
            super().begin(data, optimizer, *rest, **state)
            at_start(optimizer)

        def steps(self):
            for step in super().steps():
                in_step(self)
                yield step

    script = importlib.import_module(f"train_{command}")
    cfg = parse(script.Config, train_flags(command, **flags), None, None)
    with clear_errors(), Watched(cfg) as run:
        script.train(cfg, run)


def interrupt(capsys, command, at, number=signal.SIGINT, **flags):
    def in_step(run):
        if run.step == at:
            signal.raise_signal(number)

    message = failure(capsys, train_watched, command, in_step, **flags, status=128 + number)
    assert "--resume" in message


def tool(capsys, command, **flags):
    """Run a tool in this process, and return the lines of JSON that it prints."""
    capsys.readouterr()
    main([command, *words(**{"precision": "fp32", "device": "cpu"} | flags)])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def failure(capsys, function, *args, status=2, **flags):
    """The message that a command fails with."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        function(*args, **flags)
    message = capsys.readouterr().err
    assert stop.value.code == status, message
    return message


def slow(*cases):
    """Cases of a test that only `-m slow` runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def launcher(ranks):
    if ranks == 1:
        return [sys.executable]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *local, f"--nproc-per-node={ranks}"]


def start(command, ranks=1, script=None, **flags):
    """Start a trainer in processes of its own."""
    line = [*launcher(ranks), str(script or ROOT / f"train_{command}.py")]
    return subprocess.Popen(
        line + train_flags(command, **flags), stderr=subprocess.PIPE, text=True, cwd=ROOT
    )


def finish(process, status=0):
    _, messages = process.communicate(timeout=180)
    assert process.returncode == status, messages
    return messages


def without_times(lines):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in lines]


ALL = """
import weakref
import torch.distributed as dist
from minirlhf import commands
from minirlhf import distributed

def finish_and_check(finish=distributed.finish):
    group = weakref.ref(dist.group.WORLD)
    finish()
    assert group() is None, "its threads live on, and now and then abort the exit"

lines = {lines}
for words in lines:
    distributed.finish = finish_and_check if words is lines[-1] else lambda: None
    commands.main(words)
"""


def run_on_ranks(ranks, lines, tmp_path):
    """One launch runs all the command lines, since starting takes longer than training."""
    (tmp_path / "all.py").write_text(ALL.format(lines=json.dumps(lines)))
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    line = [*launcher(ranks), tmp_path / "all.py"]
    return finish(subprocess.Popen(line, stderr=subprocess.PIPE, env=env, text=True))


def assert_same_run(a, b):
    for ours, theirs in zip(*(read_jsonl(out / "metrics.jsonl") for out in (a, b)), strict=True):
        del ours["seconds"], theirs["seconds"]
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-5)
    assert largest_difference(a / "model", b / "model") < 1e-5


def two_nodes(command, *flags, ranks=1, script=None):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    agent = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        f"--nproc-per-node={ranks}",
    ]
    agent += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = script or ROOT / f"train_{command}.py"
    lines = [
        [*agent, f"--node-rank={n}", script, *train_flags(command, **flags[n])] for n in (0, 1)
    ]
    return [subprocess.Popen(line, stderr=subprocess.PIPE, text=True) for line in lines]
