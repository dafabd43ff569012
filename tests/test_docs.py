"""The manual's examples and the notebooks run, and the package keeps its layers."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
LONG_NOTEBOOKS = "brax|ablations"  # the manual's pages run the same features
LAYERS = [
    "__main__", "cli", "report", "tasks", "theory", "workflows", "baselines", "algorithm", "loop", "searching config",
    "composition", "falsification repair accept verification", "parts", "evidence", "evaluate", "ending", "rollout",
    "problem", "stl policy", "errors garbage guards prng", "types",
]  # fmt: skip


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


# The released manual's programs have to keep working. Its recipe for gradients, an agreed break, is left out. A program
# whose lines are all still in today's manual is run there.
PROGRAMS = {page.name: examples(page) for page in PAGES if examples(page)}
for file in sorted(ROOT.glob("tests/stored/manual-*/*")):
    released = file.read_text(encoding="utf-8")
    if not set(released.splitlines()) <= set(PROGRAMS.get(f"{file.stem}.md", "").splitlines()):
        PROGRAMS[f"{file.parent.name}-{file.stem}"] = released


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_examples_run(program, tmp_path):
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(file, marks=pytest.mark.exhaustive if re.search(LONG_NOTEBOOKS, file.stem) else pytest.mark.slow)
        for file in NOTEBOOKS
    ],
    ids=lambda file: file.stem,
)
def test_the_notebooks_run(file, tmp_path):
    command = [sys.executable, "-m", "jupyter", "execute", file.name]
    (tmp_path / file.name).write_bytes(file.read_bytes())
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(
            r"\]\((?!http)([^)#]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
        ):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_imports_point_one_way():
    depth = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
    for file in set(ROOT.glob("dpr/**/*.py")) - {ROOT / "dpr/__init__.py"}:
        own = file.relative_to(ROOT / "dpr").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "dpr":
                for used in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert used == own or depth[used] > depth[own], f"{file} imports {used}"
