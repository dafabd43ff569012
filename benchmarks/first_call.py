"""A new process with an empty compilation cache: python -m benchmarks.first_call [OTHER_PYTHON]

It times the README's example and `dpr refine`. Given the interpreter of an environment that has another version of
dpr installed, it takes turns between the two.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TURNS = 3
README = (Path(__file__).parent.parent / "README.md").read_text(encoding="utf-8")
COMMANDS = {
    "the README's example": ["-c", re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]],
    "dpr refine": ["-m", "dpr", "refine"],
}


def seconds(python, arguments):
    with tempfile.TemporaryDirectory() as folder:
        start, env = time.perf_counter(), os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        done = subprocess.run([python, *arguments], cwd=folder, env=env, check=True, capture_output=True, text=True)
        assert "proved:" in done.stdout, done.stdout
        return time.perf_counter() - start


if __name__ == "__main__":
    for name, arguments in COMMANDS.items():
        turns = [[seconds(python, arguments) for python in (sys.executable, *sys.argv[1:])] for _ in range(TURNS)]
        ours, *others = map(statistics.median, zip(*turns, strict=True))
        print(f"{name}: {ours:.1f} s", *(f"against {other:.1f} s, {other / ours:.2f}x" for other in others), flush=True)
