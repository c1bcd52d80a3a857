"""What the examples share: a folder under runs/, and running `minirlhf` commands in it."""

import io
import json
import re
import shlex
import sys
import time
from argparse import ArgumentParser
from contextlib import redirect_stdout
from pathlib import Path

from minirlhf.commands import main


class Workshop:
    def __init__(self, name: str, parser: ArgumentParser | None = None) -> None:
        parser = parser or ArgumentParser()
        parser.add_argument("--steps", help="train only so long at each stage, as a quick trial")
        self.args = parser.parse_args()
        self.folder = Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        self.folder.mkdir(parents=True)

    def write(self, name: str, rows: list[dict]) -> Path:
        path = self.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def run(self, command: str, flags: str = "", **paths: object) -> Path:
        """Run a command that makes a model, and return that model's folder."""
        out = self.folder / command
        if self.args.steps and command != "init":
            flags = re.sub(r"--(steps|epochs) \S+", "", flags) + f" --steps {self.args.steps}"
        with redirect_stdout(sys.stderr):
            minirlhf(command, flags, **paths, out=out)
        return out if command == "init" else out / "model"

    def sample(self, model: object, rows: list[dict], flags: str, **paths: object) -> list[dict]:
        with redirect_stdout(io.StringIO()) as lines:
            minirlhf(
                "sample", f"{flags} --jsonl", model=model, data=self.write("tests", rows), **paths
            )
        return [json.loads(line) for line in lines.getvalue().splitlines()]


def minirlhf(command: str, flags: str, **paths: object) -> None:
    """Show the command as you would type it, and run it."""
    words = [command, *(w for k, v in paths.items() for w in (f"--{k}", str(v))), *flags.split()]
    print("\n$ minirlhf", shlex.join(words), file=sys.stderr)
    main(words)
