"""The manual's commands and code run, and its links and flags exist.

Tiny models stand in for the hub's, as folders of the same names.
"""

import ast
import importlib
import inspect
import re
import shlex
import shutil
from dataclasses import fields

import pytest
from helpers import ROOT, read_jsonl, reward_model, train, write_jsonl

from minirlhf.commands import TRAINERS, main
from minirlhf.common.flags import option, parse
from minirlhf.run import script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def desk(tiny, pairs, tmp_path, monkeypatch):
    """A working folder with everything that the manual's examples name."""
    monkeypatch.chdir(tmp_path)
    for name in ("distilbert/distilgpt2", "A", "B", "M"):
        shutil.copytree(tiny, name)
    reward_model(tiny, tmp_path / "R")
    rows = read_jsonl(pairs)
    for name in ("pairs", "answers", "prompts", "questions"):
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
    write_jsonl(tmp_path / "responses.jsonl", [{"prompt": "a", "response": "b"}])
    (tmp_path / "sequences.txt").write_text("ACGT TGCA\n" * 9)
    return tmp_path


def run_command(words, desk):
    if words[0] == "torchrun":  # test_distributed.py launches it; here the trainer's flags count
        at = next(n for n, word in enumerate(words) if word.startswith("train_"))
        parse(importlib.import_module(words[at][:-3]).Config, words[at + 1 :], None, None)
    elif words[:2] == ["minirlhf", "serve"]:  # test_remote.py starts it
        parse(importlib.import_module("minirlhf.commands.serve").Config, words[2:], None, None)
    else:
        if words[1] == "report":
            pytest.importorskip("matplotlib")
            for run in (desk / word for word in words[2:] if not (desk / word).exists()):
                train("ppo", model="M", data="prompts.jsonl", out=run)
        main(words[1:] + ["--steps", "2"] * (words[1] in TRAINERS and "--resume" not in words))


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(code):
    """Ours, as words. Others, such as pip's, can't be run here."""
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines())
    return [words for words in lines if words[:1] in (["minirlhf"], ["torchrun"])]


RUNNABLE = [p for p in PAGES if any(kind == "python" or commands(code) for kind, code in blocks(p))]
RUNNABLE.remove(ROOT / "docs/papers.md")  # test_papers.py runs those, at a smaller size


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.stem)
def test_commands_and_code_run(page, desk):
    for language, code in blocks(page):
        if "import AutoModel" in code:
            pytest.importorskip("transformers")
        if language == "python":
            exec(compile(code, page.name, "exec"), {"__name__": "sample"})
        for words in commands(code) if language == "sh" else []:
            run_command(words, desk)


def test_links_lead_where_they_say():
    pattern = re.compile(r"\[([^\[\]]*)\]\((?!https?:)([^)\s]+)\)")
    links = [(page, *link) for page in PAGES for link in pattern.findall(page.read_text())]
    assert len(links) > 50
    for page, text, target in links:
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        if path.suffix == ".py" and text.startswith("`"):
            names = {getattr(node, "name", "") for node in ast.walk(ast.parse(path.read_text()))}
            assert text.strip("`") in names, target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target


def test_all_that_a_script_is_given_is_described():
    text = (ROOT / "docs/scripts.md").read_text()
    assert [name for name in script.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_the_listed_functions_have_those_arguments():
    text, checked = "".join(page.read_text() for page in PAGES), 0
    for module, table in re.findall(r"\| `(minirlhf\.[\w.]+)` \| Gives \|\n(.*?)\n\n", text, re.S):
        cells = " ".join(line.split("|")[1] for line in table.splitlines())
        for name, arguments in re.findall(r"`(\w+)\((.*?)\)`", cells):
            real = inspect.signature(getattr(importlib.import_module(module), name)).parameters
            assert ", ".join(real).startswith(arguments), name
            checked += 1
    assert checked > 30


def test_every_flag_that_is_named_exists():
    modules = [f"train_{name}" for name in TRAINERS]
    modules += [
        f"minirlhf.commands.{name}" for name in ("sample", "score", "compare", "serve", "init")
    ]
    specs = [spec for name in modules for spec in fields(importlib.import_module(name).Config)]
    known = {option(prefix + spec.name) for spec in specs for prefix in ("", "no_")}
    known |= {"--help", "--check", "--t5", "--angles"}
    for page in PAGES:
        if page.stem != "performance":  # which has the benchmark's flags
            assert set(re.findall(r"`(--[a-z][\w-]*)", page.read_text())) <= known, page
