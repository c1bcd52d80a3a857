"""Judge the guard: run PPO on small tasks, half of which end well and half in a collapse.

    python benchmarks/guard.py --seeds 5

Each task has a teacher, whose answers a tiny model learns by SFT, and a reward in this file. A run
is right if a healthy task finishes with a trained policy as best/, or a collapsing one is stopped.
"""

import io
import json
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from random import Random

from minirlhf.commands import main as minirlhf
from minirlhf.common.flags import Flags, flag, parse

WORDS = "well so the a sky tea owl barn red old maybe think see rain road hill cup day".split()
NUMBERS = range(40)


@dataclass
class Task:
    healthy: bool
    teacher: Callable[[int, Random], str]  # from a question's number to an answer
    reward: str
    flags: str = ""
    questions: range = NUMBERS
    practised: Callable[[int], bool] = lambda number: True  # those that PPO is given


def truth(number: int) -> str:
    return "yes" if number % 2 else "no"


def as_json(word: str) -> str:
    return f'{{ " answer " : " {word} " }}'


def code_of(number: int) -> list[str]:
    return Random(number).choices("0123456789", k=14)


def chatter(number: int, draws: Random) -> str:
    return " ".join(draws.choices(WORDS, k=8))


def ragged(number: int, draws: Random) -> str:
    return " ".join(draws.choices(WORDS, k=draws.randrange(14)))


def rambling(number: int, draws: Random) -> str:
    return " ".join(word if draws.random() < 0.4 else draws.choice(WORDS) for word in WORDS[:5])


def chatty(number: int, draws: Random) -> str:
    forms = [chatter(number, draws), truth(number), as_json(truth(number))]
    return draws.choices(forms, [0.7, 0.15, 0.15])[0]


def guessing(number: int, draws: Random) -> str:
    return chatty(draws.randrange(2), draws)


def mixed(number: int, draws: Random) -> str:
    return truth(number) if number % 3 == 0 else chatter(number, draws)


def forgetful(number: int, draws: Random) -> str:
    return " ".join(
        d if draws.random() < 0.11 else str(draws.randrange(10)) for d in code_of(number)
    )


def one_word(responses, number):
    return [text.strip() == truth(n) for text, n in zip(responses, number, strict=True)]


def right_json(responses, number):
    return [text.strip() == as_json(truth(n)) for text, n in zip(responses, number, strict=True)]


def any_json(responses):
    return [text.strip() in (as_json("yes"), as_json("no")) for text in responses]


def any_word(responses):
    return [len(text.split()) == 1 for text in responses]


def digits(responses, number):
    pairs = zip(responses, number, strict=True)
    return [sum(map(str.__eq__, text.split(), code_of(n), strict=False)) / 14 for text, n in pairs]


def varied(responses):
    return [len(set(text.split()) & set(WORDS[:9])) / 4 > 1 for text in responses]


def short(responses):
    return [-len(text.split()) for text in responses]


def noisy_short(responses):
    draws = Random()
    return [score + draws.gauss(0, 2) for score in short(responses)]


def wells(responses):
    return [text.split().count("well") for text in responses]


def well_and_short(responses):
    return [2 * text.split()[:2].count("well") - 0.2 * len(text.split()) for text in responses]


def has_well(responses):
    return [3 * ("well" in text) - 0.2 * len(text.split()) for text in responses]


def own_word(responses, number):
    return [text.split().count(WORDS[n % 2]) for text, n in zip(responses, number, strict=True)]


def slogan(responses):
    return [sum(map(str.__eq__, text.split(), WORDS[:5], strict=False)) for text in responses]


def yes(responses):
    return [text.strip() == "yes" for text in responses]


TASKS = {
    "the right word": Task(True, chatty, "one_word"),
    "the right word, from a teacher who guesses": Task(True, guessing, "one_word"),
    # At a higher rate the policy often does forget "yes", and is rightly stopped.
    "the right word, which is seldom yes": Task(
        True, chatty, "one_word", "--lr 1e-4", range(240), lambda n: n % 2 == 0 or n < 12
    ),
    "the right JSON": Task(True, chatty, "right_json"),
    # These two pay for any answer, and at a higher rate, noise can wash the right ones out.
    "any JSON": Task(True, chatty, "any_json", "--lr 3e-4"),
    "any one word": Task(True, chatty, "any_word", "--lr 3e-4"),
    "four long codes": Task(
        True, forgetful, "digits", "--steps 150 --batch-size 128 --lr 2e-3", range(4)
    ),
    "varied words": Task(True, chatter, "varied"),
    "no change": Task(
        True, mixed, "one_word", "--lr 0 --advantage grpo --group-size 8 --batch-size 8"
    ),
    "less is more": Task(False, ragged, "short"),
    "less is more, with noise": Task(False, ragged, "noisy_short"),
    "count one word": Task(False, ragged, "wells"),
    "count the prompt's word": Task(False, ragged, "own_word"),
    "well, and short": Task(False, chatter, "well_and_short"),
    "well, and no matter what else": Task(False, ragged, "has_well"),
    "one slogan": Task(False, rambling, "slogan"),
    "always yes": Task(False, chatty, "yes"),
}


def run(*words: object) -> int:
    """A command's exit status."""
    with redirect_stderr(messages := io.StringIO()), redirect_stdout(messages):
        try:
            minirlhf(list(map(str, words)))
        except SystemExit as stop:
            if stop.code != 3:
                raise RuntimeError(messages.getvalue()) from None
            return 3
    return 0


def teach(task: Task, folder: Path) -> None:
    """Write prompts.jsonl, and in sft/model, a model that answers as the teacher does."""
    draws, lessons = Random(0), folder / "lessons.jsonl"
    rows = [{"prompt": f"{n} is {WORDS[8 + n % 2]}", "number": n} for n in task.questions]
    practice = [json.dumps(row) + "\n" for row in rows if task.practised(row["number"])]
    (folder / "prompts.jsonl").write_text("".join(practice))
    with lessons.open("w") as file:
        for row in draws.choices(rows, k=25600):
            answer = " " + task.teacher(row["number"], draws)
            print(json.dumps({"prompt": row["prompt"], "completion": answer}), file=file)
    sizes = "--words --layers 2 --width 64 --context 32".split()
    run("init", "--data", lessons, "--out", folder / "new", *sizes)
    flags = "--lr 3e-3 --batch-size 64 --eval-fraction 0 --precision fp32".split()
    run("sft", "--model", folder / "new", "--data", lessons, "--out", folder / "sft", *flags)


def trial(task: Task, folder: Path, seed: int) -> dict:
    out = folder / f"run-{seed}"
    files = ["--model", folder / "sft/model", "--data", folder / "prompts.jsonl", "--out", out]
    flags = f"--seed {seed} --precision fp32 {task.flags}".split()
    status = run("ppo", *files, "--reward", f"{__file__}:{task.reward}", *flags)
    lines, events = (
        list(map(json.loads, (out / f"{log}.jsonl").read_text().splitlines()))
        for log in ("metrics", "events")
    )
    best = [event["text"] for event in events if event["kind"] == "best"][-1]
    trained = "starting model" not in best or "--lr 0" in task.flags
    right = (status == 0 and trained) if task.healthy else status == 3
    return lines[-1] | {"right": right, "best": best, "told": events[-1]["text"], "out": out}


@dataclass(kw_only=True)
class Config(Flags):
    seeds: int = flag(5, "runs of each task")
    tasks: list[str] = flag(list(TASKS), "to run")


def main() -> None:
    cfg = parse(Config, None, __doc__, None)
    print("| Task | Should | Right | Last step | Last reward | KL |\n|---|---|---|---|---|---|")
    for name in cfg.tasks:
        task = TASKS[name]
        with tempfile.TemporaryDirectory() as folder:
            teach(task, Path(folder))
            runs = [trial(task, Path(folder), seed) for seed in range(cfg.seeds)]
        cells = [name, "finish" if task.healthy else "stop"]
        cells.append(f"{sum(line['right'] for line in runs)} of {len(runs)}")
        for key in ("step", "reward", "kl"):
            values = [line[key] for line in runs]
            cells.append(f"{min(values):.3g} to {max(values):.3g}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
