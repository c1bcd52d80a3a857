"""The shape of the package: what may import what, and how much there is to read."""

import ast
import re
import subprocess
import sys

import pytest
from helpers import ROOT

import minirlhf

PACKAGE = ROOT / "minirlhf"
LAYERS = "kernels algorithm common tokenizer pretrained data rewards run exact commands".split()
ALGORITHM = [path for path in PACKAGE.glob("*.py") if not path.name.startswith("__")]


def imports(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(name):
    return LAYERS.index(name if (PACKAGE / name).is_dir() else "algorithm")


def test_a_module_imports_only_its_own_layer_and_those_to_the_left():
    for path in [*ALGORITHM, *PACKAGE.glob("*/**/*.py")]:
        own = layer(path.relative_to(PACKAGE).parts[0])
        for name in imports(path):
            if name.startswith("minirlhf.") and name != "minirlhf.__version__":
                assert layer(name.split(".")[1]) <= own, f"{path} imports {name}"


def test_flags_and_tokenizers_need_no_torch():
    paths = [path for name in ("common", "tokenizer") for path in (PACKAGE / name).glob("[!_]*.py")]
    code = "".join(f"import minirlhf.{path.parent.name}.{path.stem}\n" for path in paths)
    code += "import sys\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("name", ["losses", "ppo", "ema"])
def test_the_maths_imports_torch_alone(name):
    packages = {module.partition(".")[0] for module in imports(PACKAGE / f"{name}.py")}
    assert packages - sys.stdlib_module_names == {"torch"}


def test_the_algorithm_is_ten_short_files_and_both_lists_give_them_in_one_order():
    listed = re.findall(r"^    (\w+\.py) ", minirlhf.__doc__, re.M)
    assert sorted(listed) == sorted(path.name for path in ALGORITHM) and len(listed) == 10
    assert re.findall(r"\]\(minirlhf/(\w+\.py)\)", (ROOT / "README.md").read_text()) == listed
    assert sum(len(path.read_text().splitlines()) for path in ALGORITHM) <= 1400
    assert max(len(path.read_text().splitlines()) for path in ROOT.glob("train_*.py")) <= 250
