"""A reward that is a Python function: file.py:name."""

import importlib.util
import inspect
import sys
import traceback
from annotationlib import Format
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from minirlhf.common.console import UserError
from minirlhf.rewards.sample import Sample, Scorer
from minirlhf.tokenizer.messages import copied, plain_text

# What a function may ask for, beside the columns of the data.
OFFERED: dict[str, Callable[[Sample], Any]] = {
    "prompts": lambda sample: plain_text(sample.prompt),
    "responses": lambda sample: sample.response,
    "completions": lambda sample: sample.response,
    "messages": lambda sample: copied(sample.prompt),
    "finished": lambda sample: sample.finished,
}
Parameter = inspect.Parameter


class FunctionScorer(Scorer):
    """Calls the function with a list for each of its parameters, which it finds by name."""

    learned = False

    def __init__(self, file: str, name: str) -> None:
        self.path, self.spec = Path(file).expanduser().resolve(), f"{file}:{name}"
        if not self.path.is_file():
            raise UserError(f"--reward {self.spec}: there is no file {file}")
        spec = importlib.util.spec_from_file_location(f"reward_{self.path.stem}", self.path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(self.path.parent))  # it may import the files beside it
        try:
            spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            raise self._failed(error) from None
        self.function: Any = getattr(module, name, None)
        if not callable(self.function):
            raise UserError(f"--reward {self.spec}: write {file}:NAME, with a function's NAME")
        # An annotation may name what only a type checker imports.
        signature = inspect.signature(self.function, annotation_format=Format.FORWARDREF)
        self.parameters = list(signature.parameters.values())

    def __call__(self, samples: Sequence[Sample]) -> Any:
        columns = list(dict.fromkeys(name for sample in samples for name in sample.columns))
        sources, named = self._sources({column.lower() for column in columns}), {}
        for name, source in sources.items():
            read = OFFERED.get(source)
            named[name] = [read(s) if read else s.column(source) for s in samples]
        kinds = {parameter.kind for parameter in self.parameters}
        if Parameter.VAR_KEYWORD in kinds:
            named = {name: [s.column(name) for s in samples] for name in columns} | named
        # In order for as long as possible, as parameters before a `/` or `*args` must be.
        in_order = []
        for parameter in self.parameters:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                in_order += [named.pop(name) for name in sources if name.startswith("*")]
            elif parameter.kind > Parameter.VAR_POSITIONAL or parameter.name not in sources:
                break
            else:
                in_order.append(named.pop(parameter.name))
        try:
            scores = self.function(*in_order, **named)
            return list(scores) if inspect.isgenerator(scores) else scores
        except (Exception, SystemExit) as error:
            raise self._failed(error) from None

    def _sources(self, columns: set[str]) -> dict[str, str]:
        """For each argument, the key of OFFERED or the column that it gets."""
        kinds = {parameter.kind for parameter in self.parameters}
        single = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        names = [p.name for p in self.parameters if p.kind not in single]
        sources = {n: n for n in names if n in OFFERED or n.lower() in columns}
        if not sources.keys() & {"responses", "completions"}:
            sources |= {n: "responses" for n in names[:2] if n in ("response", "completion")}
        sources |= {n: "prompts" for n in names if n == "prompt" and n not in sources}

        # A function that doesn't name the responses takes (prompts, responses) by position.
        places = [p.name for p in self.parameters if p.kind < Parameter.VAR_POSITIONAL][:2]
        if Parameter.VAR_POSITIONAL in kinds:
            places = [*places, "*1", "*2"][:2]
        if not {"responses", "completions"} & {*sources.values()}:
            if len(places) == 2 and (places[1] not in sources or places[0].startswith("prompt")):
                sources |= dict(zip(places, ("prompts", "responses"), strict=True))
            elif Parameter.VAR_KEYWORD in kinds and not places:
                sources |= {"responses": "responses", "completions": "completions"}
            else:
                raise UserError(f"the reward {self.spec} needs a parameter named `responses`")
        if "prompts" not in sources.values():
            if places[1:] and places[0] not in sources and sources.get(places[1]) in OFFERED:
                sources[places[0]] = "prompts"
            elif Parameter.VAR_KEYWORD in kinds:
                sources["prompts"] = "prompts"
        for p in self.parameters:
            if p.name in names and p.name not in sources and p.default is p.empty:
                raise UserError(
                    f"the reward {self.spec} wants `{p.name}`, which is not a column of the data. "
                    f"It can have: {', '.join([*OFFERED, *sorted(columns)])[:300]}"
                )
        return sources

    def _failed(self, error: BaseException) -> UserError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(self.path)]
        where = "".join(lines[-1:])
        return UserError(f"the reward {self.spec} raised {type(error).__name__}{where}: {error}")
