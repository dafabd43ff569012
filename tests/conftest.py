import os
import sys
import tempfile
import warnings

import hypothesis
import jax
import matplotlib
import pytest

from dpr import cli

WORTH_CACHING = 0.1  # seconds of compiling; JAX's default of 1 leaves out most of the programs of a repair

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Workers and subprocesses share compiled programs, and leave the user's own cache alone."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = str(WORTH_CACHING)
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", WORTH_CACHING)


def pytest_collection_modifyitems(items):
    """The docstrings' examples that run a search or a repair are slow."""
    quick = tuple(f"dpr.{name}." for name in "errors policy problem stl tasks verification".split())
    for item in items:
        if isinstance(item, pytest.DoctestItem) and not item.name.startswith(quick):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def forget_compiled_programs():
    """Each one holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def data():
    if "DPR_DATA" not in os.environ:
        pytest.skip("DPR_DATA is not set")
    from benchmarks.arch import data

    return data


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `dpr ...` in this process and in an empty folder, for its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", warnings.showwarning)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["dpr", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing is most of the time that a run folder takes."""
    monkeypatch.setattr("dpr.report.page._pictures", lambda result: [])
