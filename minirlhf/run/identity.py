"""What makes two runs the same one: on resuming, and between the machines of one launch."""

import hashlib
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from minirlhf import distributed
from minirlhf.common import hub, previous
from minirlhf.common.console import UserError
from minirlhf.common.flags import default_of, option
from minirlhf.common.settings import TrainSettings
from minirlhf.pretrained import adapters
from minirlhf.rewards.reward import FUNCTION, SERVER, model_in

Description = dict[str, Any]  # what config.json holds


def fingerprints(cfg: TrainSettings) -> dict[str, str]:
    """For each flag that names an input: a hash of its contents, wherever they are kept."""
    return {
        spec.name: fingerprint(kind, getattr(cfg, spec.name))
        for spec in fields(cfg)
        if (kind := spec.metadata.get("on_resume")) not in (None, "free")
    }


def differences(cfg: TrainSettings, before: Description, now: Description) -> dict[str, str]:
    """The flags that bear on the maths and are not as they were, with what to say of each."""
    found = {}
    for spec in fields(cfg):
        name, kind = spec.name, spec.metadata.get("on_resume")
        was = before.get(name, default_of(spec))
        if name in now["fingerprints"]:
            known = before["fingerprints"].get(name) or fingerprint(str(kind), was)
            for reward in was if kind == "reward" else []:  # older runs have these in full
                known = known if model_in(reward) else known.replace(reward, _placeless(reward))
            if known != now["fingerprints"][name]:
                found[name] = f"{option(name)} is not what it was"
        elif name == "reward_tokenizer":
            then, here = previous.located(was, before), previous.located(now[name], now)
            if was != now[name] and then != here:
                found[name] = f"{option(name)} is not what it was"
        elif kind != "free" and was != now[name]:
            found[name] = f"{option(name)} was {was} and is now {now[name]}"
    return found | {n: f"this trainer has no {option(n)}" for n in before if n not in now}


def check_machines_agree(cfg: TrainSettings, mine: Description) -> None:
    """Every process holds the whole batch, and takes it on trust that the others' is the same."""
    functions = [m[1] for spec in getattr(cfg, "reward", []) if (m := FUNCTION.fullmatch(spec))]
    code = _digest(filter(Path.is_file, (Path(file).expanduser() for file in functions)))
    (first, first_code), *others = distributed.gather((mine, code))
    for rank, (theirs, their_code) in enumerate(others, start=1):
        names = {*differences(cfg, first, theirs), *["reward"] * (their_code != first_code)}
        if names:
            raise UserError(
                f"process {rank} does not have the same {', '.join(map(option, sorted(names)))} "
                "as process 0. Give every machine the same flags, and the same copy of each file.",
                everywhere=True,
            )


def fingerprint(kind: str, value: Any) -> str:
    if kind == "reward":
        models = [(spec, model_in(spec)) for spec in value]
        return " ".join(
            s.replace(m, fingerprint("model", m), 1) if m else _placeless(s) for s, m in models
        )
    files: list[Path] = []
    for name in [value] if isinstance(value, str | Path) else value or []:
        if kind == "files":
            files += map(hub.data_file, hub.data_names([name]))
        else:
            small = [adapters.model_folder(name) / file for file in hub.SMALL_FILES]
            files += [*filter(Path.exists, small), *adapters.weight_files(name)]
    return _digest(files)


def _placeless(spec: str) -> str:
    """A server may come back elsewhere. A function is known by name, so that it can be mended."""
    return "server" if spec.startswith(SERVER) else Path(spec).name


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
