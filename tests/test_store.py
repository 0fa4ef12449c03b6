"""Programs on disk are used again, and whatever is wrong with the store costs one compilation."""

import os
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jdimred
from jdimred import StandardScaler
from jdimred._numerics.arithmetic import reciprocal
from jdimred._runtime import programs
from tests.helpers import ROOT, close


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JDIMRED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "_program", lru_cache(0)(programs._program.__wrapped__))
    return tmp_path / "cache/programs"


@pytest.fixture
def compiles(compilations):
    """Whether a call, with nothing in memory, has to compile."""

    def call(size=3, function=reciprocal):
        compilations.clear()
        close(programs.call(function, np.full(size, 4, np.float32)), np.full(size, 0.25))
        return bool(compilations)

    return call


def test_a_loaded_programs_result_has_the_type_of_a_fresh_ones(compiles):
    assert compiles()
    loaded = programs.call(reciprocal, np.ones(3, np.float32))
    assert jax.typeof(loaded) == jax.typeof(jax.numpy.ones(3, np.float32))


def test_a_program_is_compiled_once(compiles, folder):
    assert [compiles(), compiles(), compiles(4)] == [True, False, True]
    assert len(list(folder.iterdir())) == 2
    assert os.name == "nt" or folder.stat().st_mode & 0o777 == 0o700


def test_settings_that_only_differ_in_value_get_their_own_answers(rng):
    x = rng.standard_normal((20, 3)) + 5
    close(StandardScaler(with_std=False).fit_transform(x), x - x.mean(axis=0))
    close(StandardScaler(with_mean=False).fit_transform(x), x / x.std(axis=0))


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b[:900] + bytes([b[900] ^ 4]) + b[901:]],
    ids=["empty", "short", "one bit"],
)
def test_a_damaged_file_is_replaced(damage, compiles, folder):
    compiles()
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize("name", ["processor", "version", "_SOURCE"])
def test_another_processor_version_or_source_has_its_own_programs(name, compiles, monkeypatch):
    compiles()
    monkeypatch.setattr(programs, "_surroundings", programs._surroundings.__wrapped__)
    assert not compiles()
    monkeypatch.setattr(programs, name, [(0, 0)] if name == "_SOURCE" else lambda *_: "other")
    assert compiles()


def test_settings_of_jax_are_in_the_key_and_are_left_alone(compiles):
    before = dict(jax.config.values)
    compiles()
    with jax.default_matmul_precision("bfloat16"):
        assert compiles()
    assert jax.config.values == before


def test_a_program_from_the_cache_of_jax_is_not_stored_again(compiles, folder, tmp_path):
    chosen = {"compilation_cache_dir": str(tmp_path), "persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[f"jax_{name}"] for name in chosen}

    def configure(settings):
        for name, value in settings.items():
            jax.config.update(f"jax_{name}", value)
        compilation_cache.reset_cache()

    configure(chosen)
    try:
        compiles()
        next(folder.iterdir()).unlink()
        compiles()
    finally:
        configure(before)
    assert not list(folder.iterdir())
    assert [compiles(), compiles()] == [True, False]


def test_the_methods_of_experiments_can_be_part_of_a_key():
    kinds = [getattr(jdimred, name) for name in jdimred.__all__]
    methods = {kind._method for kind in kinds if hasattr(kind, "_method")}
    methods = {method for method in methods if method.statistic or method.padding}
    assert len({programs._path_of(method) for method in methods} - {None}) == len(methods) >= 7


def test_the_users_own_code_is_never_stored(compiles, folder):
    assert [compiles(function=lambda x: 1 / x) for _ in range(2)] == [True, True]
    assert not list(folder.iterdir())


def test_a_full_disk_leaves_nothing_behind(compiles, folder, monkeypatch):
    def fails(path, content):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fails)
    assert [compiles(), compiles()] == [True, True]
    assert list(folder.parent.rglob("*")) == [folder]


@pytest.mark.parametrize("place", ["off", "file/cache"])
def test_no_store_and_one_that_cannot_be_made(place, compiles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JDIMRED_CACHE", place)
    Path("file").touch()
    assert [compiles(), compiles()] == [True, True]
    assert os.listdir() == ["file"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes.")
def test_a_folder_that_others_may_write_to_is_not_read(compiles, folder):
    compiles()
    folder.chmod(0o777)
    assert compiles()


def test_the_file_used_longest_ago_makes_room(compiles, folder, monkeypatch):
    for size in (5, 6):
        compiles(size)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setattr(programs, "_MAX_BYTES", 2.8 * path.stat().st_size)
    assert [compiles(size) for size in (5, 7, 5, 6)] == [False, True, False, True]
    assert len(list(folder.iterdir())) == 2


_SCRIPT = """
import sys, jax, numpy as np
from jdimred import PCA
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
variance = PCA(1).fit(np.eye(30, 4)).explained_variance_[0]
print(round(29 * variance, 9), "compile_duration" in str(events), "optax" in sys.modules)
"""


def test_processes_share_the_store_and_a_later_one_compiles_nothing(folder):
    def start():
        command = [sys.executable, "-c", _SCRIPT]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=ROOT, text=True, **pipes)

    assert [one.communicate()[0].split()[0] for one in [start(), start()]] == ["1.0"] * 2
    assert start().communicate()[0].split() == ["1.0", "False", "False"]
    assert [path.parent for path in folder.parent.rglob("*") if path != folder] == [folder]
