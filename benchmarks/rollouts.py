"""Sample groups of long responses with minirlhf, transformers and CTranslate2, and compare rates.

    pip install -e ".[dev]" ctranslate2
    python benchmarks/rollouts.py --data gsm8k-test.jsonl

The file has rows of `question` and `answer`. All sides get the same ids, and sample the full
softmax in fp32. Each run is a process of its own, and is timed after a short one to warm up.
"""

import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import torch

from minirlhf.common.console import say
from minirlhf.common.flags import REQUIRED, flag, parse
from minirlhf.common.settings import Settings
from minirlhf.distributed import generator
from minirlhf.pretrained import hardware, load_tokenizer
from minirlhf.pretrained.loader import Loader
from minirlhf.sampler import Sampling

GROUP = 8
Ids = list[list[int]]
Engine = Callable[[Ids, int, list[int]], int]  # (prompts, limit, stop ids) -> tokens sampled


@dataclass
class Job:
    prompts: int
    length: int  # of a prompt: its question, after as much of some worked examples as that takes
    new_tokens: int
    ends: bool = False  # at EOS; else every response runs to the limit
    same_examples: bool = False


JOBS = {
    "long-prompts": Job(4, 350, 96),
    "long-responses": Job(4, 80, 384),
    "uneven": Job(8, 0, 512, ends=True),
    "same-examples": Job(4, 350, 96, same_examples=True),
}


@dataclass(kw_only=True)
class Config:
    data: str = flag(REQUIRED, "a JSON Lines file of questions and answers")
    model: str = flag("HuggingFaceTB/SmolLM2-135M-Instruct", "a chat model")
    jobs: list[str] = flag(list(JOBS)[:3], ", ".join(JOBS))
    sides: list[str] = flag(["ours", "transformers", "ctranslate2"], "to run")
    repeats: int = flag(1, "runs of each side")


def ours(name: str) -> Engine:
    loader = Loader(Settings(precision="fp32"))
    model = loader.load_frozen(name)  # as a trainer has it: preparing its copy is timed

    def run(prompts: Ids, limit: int, stop: list[int]) -> int:
        rows = loader.workers.sample(model, prompts, Sampling(limit, stop), generator(0), GROUP)
        return sum(row.trained_tokens for row in rows)

    return run


def transformers(name: str) -> Engine:
    from transformers import AutoModelForCausalLM

    device = hardware.find_device("auto")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    model.generation_config.eos_token_id = None
    torch.manual_seed(0)

    def run(prompts: Ids, limit: int, stop: list[int]) -> int:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(p)) + p for p in prompts], device=device)
        options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
        options |= {"max_new_tokens": limit, "eos_token_id": stop or None, "pad_token_id": 0}
        new = model.generate(
            ids.clamp(min=0), attention_mask=ids >= 0, num_return_sequences=GROUP, **options
        )[:, width:].tolist()
        return sum(next((i for i, x in enumerate(r, 1) if x in stop), len(r)) for r in new)

    return run


def ctranslate2(name: str) -> Engine:
    import ctranslate2 as ct2

    with tempfile.TemporaryDirectory() as folder:
        ct2.converters.TransformersConverter(name).convert(folder, force=True)
        threads = torch.get_num_threads()
        model = ct2.Generator(folder, "auto", compute_type="float32", intra_threads=threads)
    spelling = load_tokenizer(name).files.tokenizer.id_to_token
    ct2.set_random_seed(0)

    def run(prompts: Ids, limit: int, stop: list[int]) -> int:
        options = {"sampling_topk": 0, "include_prompt_in_result": False, "return_end_token": True}
        options |= {"max_length": limit} | ({"end_token": stop} if stop else {"min_length": limit})
        # Each prompt is repeated, since `num_hypotheses` is slower.
        tokens = [list(map(spelling, prompt)) for prompt in prompts for _ in range(GROUP)]
        results = model.generate_batch(tokens, **options)
        return sum(len(ids) for result in results for ids in result.sequences_ids)

    return run


def make_prompts(cfg: Config, job: Job) -> Ids:
    tokenizer = load_tokenizer(cfg.model)
    rows = [json.loads(line) for line in Path(cfg.data).read_text().splitlines()]
    chats = tokenizer.prompts([[{"role": "user", "content": row["question"]}] for row in rows[:99]])
    asked = [ids for ids in chats if len(ids) <= job.length or not job.length][: job.prompts]
    prompts = []
    for number, ids in enumerate(asked, start=1):
        first = 100 + 10 * (0 if job.same_examples else number)
        worked = "".join(f"{r['question']}\n{r['answer']}\n\n" for r in rows[first : first + 10])
        prompts.append(tokenizer.prompts([worked])[0][: max(0, job.length - len(ids))] + ids)
    return prompts


def rate(cfg: Config, side: str, job: Job) -> float:
    """Tokens a second."""
    engine = {f.__name__: f for f in (ours, transformers, ctranslate2)}[side](cfg.model)
    prompts, stop = make_prompts(cfg, job), list(load_tokenizer(cfg.model).stop_ids) * job.ends
    engine([prompt[:8] for prompt in prompts], 2, stop)
    start = time.perf_counter()
    tokens = engine(prompts, job.new_tokens, stop)
    seconds = time.perf_counter() - start
    say(f"{side}: {tokens} tokens in {seconds:.1f} s")
    return tokens / seconds


def main() -> None:
    cfg = parse(Config, None, __doc__, None)
    hardware.use_huge_pages()  # through the environment, so all sides get it
    print("| Tokens a second |", " | ".join(cfg.sides), "| Over the best other |")
    print("|---" * (len(cfg.sides) + 2) + "|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in cfg.jobs:
            runs = [
                [pool.submit(rate, cfg, side, JOBS[name]).result() for side in cfg.sides]
                for _ in range(cfg.repeats)
            ]
            rates = [median(side) for side in zip(*runs, strict=True)]
            ratio = f"{rates[0] / max(rates[1:]):.1f}x" if rates[1:] else ""
            print(f"| {name} |", *(f"{x:.0f} |" for x in rates), ratio, "|", flush=True)


if __name__ == "__main__":
    main()
