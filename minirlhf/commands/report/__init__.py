"""Draw runs' curves, settings and samples on one self-contained HTML page. They may be running."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from minirlhf.commands.report.runs import RunLog
from minirlhf.common.console import UserError, printable
from minirlhf.common.errors import import_extra


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("minirlhf report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="trainers' --out folders")
    parser.add_argument("--out", type=Path, help="the page (default: the first run's report.html)")
    args = parser.parse_args(argv)
    out = args.out or args.runs[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):  # and so it can't overwrite a log
        raise UserError(f"--out {out} must end in .html")
    import_extra("matplotlib", "plot", "minirlhf report")
    from minirlhf.commands.report.page import render

    try:
        out.write_text(render([RunLog.read(folder) for folder in args.runs]), encoding="utf-8")
    except OSError as error:
        raise UserError(f"the report can't be made: {error}") from None
    print(printable(str(out)))
