"""A language model as judge. It writes nothing: the score is read from its next token's logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from minirlhf.batch import Batch, Row
from minirlhf.common.console import UserError
from minirlhf.data.encode import cut_middle
from minirlhf.kernels.attention import soft_cap
from minirlhf.kernels.chunks import logit_cap
from minirlhf.pretrained import load_tokenizer
from minirlhf.pretrained.loader import Loader
from minirlhf.rewards.models import run_rows
from minirlhf.rewards.sample import Sample, Scorer
from minirlhf.tokenizer.messages import plain_text

ONE = 'Prompt: """{prompt}"""\nResponse: """{response}"""\n\n{question} Answer yes or no.'
TWO = (
    'Prompt: """{prompt}"""\nResponse A: """{a}"""\nResponse B: """{b}"""\n\n'
    "{question} For which response is that more true? A or B?"
)


class JudgeScorer(Scorer):
    log_odds = True

    def __init__(self, name: str, question: str | None, loader: Loader) -> None:
        if not question:
            raise UserError('a judge needs a --judge-question, such as "Is the response polite?"')
        self.question, self.loader = question, loader
        self.tokenizer = load_tokenizer(name, "language")
        self.tokenizer.template.variables["enable_thinking"] = False  # Qwen3 answers at once
        self.yes_no = self._first_tokens(["yes", "Yes"], ["no", "No"])
        self.a_b = self._first_tokens(["A"], ["B"])
        self.model = loader.load_frozen(name, role=f"judge {name}")
        self.sharded = self.model.sharded

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        """The log-odds of yes or, for a row with a `reference`, of the response beating that."""
        asked: list[tuple[str, tuple[list[int], list[int]]]] = []
        for sample in samples:
            fill = {"prompt": _quoted(plain_text(sample.prompt)), "question": self.question}
            response, reference = _quoted(sample.response), sample.column("reference")
            if reference in (None, ""):
                asked.append((ONE.format(response=response, **fill), self.yes_no))
            else:  # in both orders, since judges favour a place
                reference = _quoted(str(reference))
                asked.append((TWO.format(a=response, b=reference, **fill), self.a_b))
                asked.append((TWO.format(a=reference, b=response, **fill), self.a_b[::-1]))
        odds = iter(self._log_odds(asked).tolist())
        return [
            next(odds) if s.column("reference") in (None, "") else (next(odds) + next(odds)) / 2
            for s in samples
        ]

    def _log_odds(self, asked: list[tuple[str, tuple[list[int], list[int]]]]) -> Tensor:
        tokenizer, matrix = self.tokenizer, self.model.vocabulary_matrix()
        if tokenizer.files.template:
            prompts = tokenizer.prompts([[{"role": "user", "content": text}] for text, _ in asked])
        else:  # nothing tells which of its special tokens mark a turn
            texts = [tokenizer.escape(text, every=True) + "\nAnswer:" for text, _ in asked]
            prompts = tokenizer.prompts(texts)
        lines = [cut_middle(ids, tokenizer.context - 1) for ids in prompts]  # the question stays
        self.count_cuts([len(ids) >= tokenizer.context for ids in prompts])

        def odds(batch: Batch, numbers: list[int]) -> Tensor:
            results = []
            for hidden, number in zip(self.model(batch, batch.states), numbers, strict=True):
                good, bad = (
                    soft_cap(matrix[ids].float() @ hidden, logit_cap(self.model)).logsumexp(0)
                    for ids in asked[number][1]
                )
                results.append(good - bad)
            return torch.stack(results)

        # Any one token will do for an answer: only the state before it is read.
        return run_rows(self.loader, [Row(ids, [[0]]) for ids in lines], odds)

    def _first_tokens(self, good: list[str], bad: list[str]) -> tuple[list[int], list[int]]:
        """The tokens that begin one answer, with or without a space, and don't begin the other."""

        def firsts(words: list[str]) -> set[int]:
            texts = [space + word for word in words for space in ("", " ")]
            return {ids[0] for ids in self.tokenizer.responses([""] * len(texts), texts)}

        only = sorted(firsts(good) - firsts(bad)), sorted(firsts(bad) - firsts(good))
        if not all(only):
            raise UserError(f"the judge's tokenizer can't tell {good[0]!r} from {bad[0]!r}")
        return only


def _quoted(text: str) -> str:
    """Text that can't close the quotation marks around it."""
    return text.strip().replace('""', "''")
