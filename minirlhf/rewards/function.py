"""A reward that is a Python function: file.py:name."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minirlhf.chat import plain_text
from minirlhf.console import UserError
from minirlhf.rewards.sample import Sample


class FunctionScorer:
    """Calls name(prompts, responses, **columns), with the columns that it has parameters for."""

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
        except Exception as error:
            raise self._failed(error) from None
        self.function: Any = getattr(module, name, None)
        if not callable(self.function):
            raise UserError(f"--reward {self.spec}: write {file}:NAME, with a function's NAME")
        self.parameters = inspect.signature(self.function).parameters

    def __call__(self, samples: Sequence[Sample]) -> Any:
        given = dict.fromkeys(name for sample in samples for name in sample.columns)
        positional = list(self.parameters)[:2]
        lower = {name.lower() for name in given}
        names = [name for name in self.parameters if name.lower() in lower]
        if any(p.kind is p.VAR_KEYWORD for p in self.parameters.values()):
            names += given
        columns = {n: [s.column(n) for s in samples] for n in names if n not in positional}
        prompts = [plain_text(sample.prompt) for sample in samples]
        try:
            scores = self.function(prompts, [sample.response for sample in samples], **columns)
            return list(scores) if inspect.isgenerator(scores) else scores
        except Exception as error:
            raise self._failed(error) from None

    def _failed(self, error: Exception) -> UserError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(self.path)]
        where = "".join(lines[-1:])
        return UserError(f"the reward {self.spec} raised {type(error).__name__}{where}: {error}")
