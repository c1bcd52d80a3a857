"""Rewards from another machine: the Open Inference Protocol (Triton, KServe), and OpenRLHF's."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from minirlhf.common.console import UserError
from minirlhf.pretrained import load_any_tokenizer
from minirlhf.rewards.http import Endpoint, Refused
from minirlhf.rewards.models import scored_rows, text_ids
from minirlhf.rewards.sample import Sample, Scorer, checked
from minirlhf.tokenizer import Tokenizer
from minirlhf.tokenizer.messages import plain_text, settings_of

Json = dict[str, Any]
TEXT_INPUTS = {
    "prompt": lambda sample: plain_text(sample.prompt),
    "response": lambda sample: sample.response,
    "text": lambda sample: sample.text,
    # Only `minirlhf serve` takes these: with them, a served reward sees all that a local one does.
    "row": lambda sample: json.dumps([sample.prompt, sample.columns], default=str),
    "marks": lambda sample: json.dumps([sample.continues, sample.finished]),
    "chat": lambda sample: json.dumps([settings_of(sample.prompt), sample.turns], default=str),
}
ID_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
DEFAULT_BATCH = 256
HALVES = {"FP16": torch.float16, "BF16": torch.bfloat16}  # Triton sends these only as raw bytes


class RemoteScorer(Scorer):
    url: str
    batch = DEFAULT_BATCH

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        parts = (samples[i : i + self.batch] for i in range(0, len(samples), self.batch))
        return [score for part in parts for score in self._score(part)]

    def _score(self, samples: Sequence[Sample]) -> list[float]:
        try:
            return checked(self.request(samples), samples, self.url)
        except Refused as error:
            if error.http_status != 413 or not (half := len(samples) // 2):  # 413: too many bytes
                raise
            return self._score(samples[:half]) + self._score(samples[half:])

    def request(self, samples: Sequence[Sample]) -> Any:
        raise NotImplementedError


class OpenRLHFScorer(RemoteScorer):
    """Its stock server adds no template or EOS. Given the model's tokenizer, we write them."""

    def __init__(self, url: str, timeout: float, tokenizer: str | None) -> None:
        self.url, self.server = url, Endpoint(url, timeout)
        self.tokenizer = load_any_tokenizer(tokenizer) if tokenizer else None
        try:
            self([Sample("Hello", " there")])  # it has no metadata to probe
        except Refused as error:
            if error.http_status not in (400, 422, 500):  # a checker may rightly want a label
                raise

    def request(self, samples: Sequence[Sample]) -> Any:
        prompts, queries = (list(map(TEXT_INPUTS[key], samples)) for key in ("prompt", "text"))
        if self.tokenizer:
            prompts, queries = self._as_trained(self.tokenizer, samples)
        choices = [(s.column("label"), s.column("answer"), "") for s in samples]
        labels = [next(label for label in some if label is not None) for some in choices]
        body = {"query": queries, "prompts": prompts, "labels": labels}
        answer = self.server.ask(body=body)
        if "rewards" not in answer:
            raise UserError(f'the reward server {self.url} sent no "rewards"')
        return answer["rewards"]

    def _as_trained(
        self, tokenizer: Tokenizer, samples: Sequence[Sample]
    ) -> tuple[list[str], list[str]]:
        """Prompts and queries as OpenRLHF's reward training writes them: the EOS comes last."""
        prompts, queries, eos = [], [], tokenizer.special.get(tokenizer.eos, "")
        rows, cuts = scored_rows(tokenizer, samples)
        self.count_cuts(cuts)
        for sample, row, cut in zip(samples, rows, cuts, strict=True):
            if cut:  # the server would cut the EOS off
                prompt, query = map(tokenizer.show, (row.prompt, [*row.prompt, *row.responses[0]]))
            else:
                prompt, query = tokenizer.as_text(sample.prompt, sample.turns or sample.response)
            query = query.rstrip("\n")
            prompts.append(prompt)
            queries.append(query if query.endswith(eos) else f"{query} {eos}")
        return prompts, queries


class InferenceScorer(RemoteScorer):
    """Reads the model's metadata, and sends the inputs that it lists."""

    def __init__(self, url: str, timeout: float, tokenizer: str | None) -> None:
        self.url, self.server = url, Endpoint(url.rstrip("/").removesuffix("/infer"), timeout)
        metadata = self.server.ask()
        try:
            config = self.server.ask("/config")
        except Refused:  # Triton has it, and KServe doesn't
            config = {}
        try:
            self._read(metadata, config)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise UserError(f"{url} did not describe a model's inputs ({error!r})") from None
        if "input_ids" in self.inputs:
            if tokenizer is None:
                raise UserError(f"{url} takes input_ids: name its --reward-tokenizer")
            self.length = self.inputs["input_ids"]["shape"][-1]  # -1 for any
            self.tokenizer = load_any_tokenizer(tokenizer)
            if self.length > 0:
                self.tokenizer.context = self.length

    def _read(self, metadata: Json, config: Json) -> None:
        if not metadata["inputs"]:
            raise UserError(
                f"{self.url} lists no inputs. In KServe, give the model get_input_types and "
                "get_output_types"
            )
        optional = {entry["name"] for entry in config.get("input", []) if entry.get("optional")}
        self.inputs: dict[str, Json] = {}
        for entry in metadata["inputs"]:
            if (kind := entry["name"].lower()) in (*TEXT_INPUTS, *ID_INPUTS):
                self.inputs[kind] = {key: entry[key] for key in ("name", "datatype", "shape")}
            elif entry["name"] not in optional:
                raise UserError(
                    f"{self.url} wants the input {entry['name']!r}, but can be sent only "
                    "prompt and response, text, or input_ids with attention_mask and token_type_ids"
                )
        if metadata.get("platform") == "minirlhf":
            own = "row", "marks", "chat"
            self.inputs |= {name: self.inputs["prompt"] | {"name": name} for name in own}
            about = metadata.get("parameters", {})
            self.learned, self.log_odds = about.get("learned", True), about.get("log_odds", False)
            self.doubt = about.get("doubt", "")

        names = [entry["name"] for entry in metadata["outputs"]]
        likely = [n for n in names if n.lower().removesuffix("s") in ("reward", "score")] or names
        if len(likely) != 1:
            raise UserError(f"{self.url} has the outputs {names}: one must be named reward")
        self.output = likely[0]
        self.half = HALVES.get(metadata["outputs"][names.index(self.output)].get("datatype"))
        rows = next(iter(self.inputs.values()), {})["shape"][0]  # -1 unless it can't batch
        if rows > 1:
            raise UserError(f"{self.url} has a fixed first dimension of {rows}: make it -1 or 1")
        self.batch = 1 if rows == 1 else config.get("max_batch_size") or DEFAULT_BATCH

    def request(self, samples: Sequence[Sample]) -> Any:
        lines = {
            k: [[read(s)] for s in samples] for k, read in TEXT_INPUTS.items() if k in self.inputs
        }
        lines |= self._ids(samples) if "input_ids" in self.inputs else {}
        inputs = []
        for kind, entry in self.inputs.items():
            data = [value for line in lines[kind] for value in line]
            if entry["datatype"] == "BOOL":
                data = list(map(bool, data))
            shape = [len(samples), len(lines[kind][0])][: len(entry["shape"])]
            inputs.append(entry | {"shape": shape, "data": data})
        wanted = {"name": self.output, "parameters": {"binary_data": self.half is not None}}
        answer = self.server.ask("/infer", {"inputs": inputs, "outputs": [wanted]})
        try:
            if self.half and answer["binary"]:
                return torch.frombuffer(bytearray(answer["binary"]), dtype=self.half)
            return {entry["name"]: entry["data"] for entry in answer["outputs"]}[self.output]
        except KeyError, TypeError, ValueError:
            raise UserError(f"the reward server {self.url} sent no {self.output!r}") from None

    def _ids(self, samples: Sequence[Sample]) -> dict[str, list[list[Any]]]:
        """The ids that the model would get here, padded on the right."""
        tokenizer = self.tokenizer
        if tokenizer.stop_ids and "cls_token" not in tokenizer.files.special:
            rows, cut = scored_rows(tokenizer, samples)
            lines = [[*row.prompt, *row.responses[0]] for row in rows]
            pad = tokenizer.eos
            if "attention_mask" not in self.inputs and any(pad in ids[1:-2] for ids in lines):
                raise UserError(
                    f"{self.url} takes no attention_mask, so it would stop reading at an EOS "
                    "inside this prompt. Give it that input, or use prompts with no EOS"
                )
        else:  # BERT's kind
            lines, _, cut = text_ids(tokenizer, samples, pair=False)
            pad = tokenizer.opening.token_to_id(tokenizer.files.special.get("pad_token", "")) or 0
        self.count_cuts(cut)
        width = max(self.length, *map(len, lines))
        return {
            "input_ids": [ids + [pad] * (width - len(ids)) for ids in lines],
            "token_type_ids": [[0] * width for _ in lines],  # it is all one segment
            "attention_mask": [[1] * len(ids) + [0] * (width - len(ids)) for ids in lines],
        }
