"""What a reward is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from minirlhf.chat import Prompt


@dataclass(frozen=True)
class Sample:
    prompt: Prompt
    response: str
    columns: dict[str, Any] = field(default_factory=dict)  # the other fields of the prompt's row

    def column(self, name: str) -> Any:
        """The field of that name, in any case, or None."""
        return next((v for k, v in self.columns.items() if k.lower() == name.lower()), None)


Scorer = Callable[[Sequence[Sample]], Any]  # gives one number for each sample
