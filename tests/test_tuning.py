"""`jdimred.tuning`, the sharing of cores, and the length of the way through the code."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn import decomposition
from threadpoolctl import threadpool_info, threadpool_limits

import jdimred
from jdimred import LDA, PCA, core
from jdimred._runtime import executor
from jdimred._tables import blas, blocks, threads
from tests.helpers import close, labelled

PACKAGE = Path(jdimred.__file__).parent


def blas_threads():
    return [one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"]


def test_a_gpus_program_is_built_on_any_host():
    x = jax.ShapeDtypeStruct((20_000, 300), np.float32)

    def program():
        return core.moments.fit.lower(x).as_text()

    usual = program()
    with jdimred.tuning(platform="gpu"):
        # One tile holds all rows, so there is no loop.
        assert "while" not in program()
    assert program() == usual
    assert "while" in usual or jax.default_backend() != "cpu"


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_another_platforms_programs_give_the_same_answer(platform, rng):
    x, y = labelled(rng, 9000, 20)
    with jdimred.tuning(platform=platform):
        found = LDA().fit(x, y).predict_proba(x[:50])
    close(found, LDA().fit(x, y).predict_proba(x[:50]), 1e-4)


@pytest.mark.parametrize(
    ("changes", "error"),
    [({"platform": "npu"}, ValueError), ({"workers": 0}, ValueError), ({"cores": 2}, TypeError)],
)
def test_bad_settings_are_refused(changes, error):
    with pytest.raises(error, match=next(iter(changes))):
        jdimred.tuning(**changes)


@pytest.mark.parametrize("limited", [True, False])
def test_the_blas_limit_can_be_switched_off(limited):
    seen = []
    with threadpool_limits(2), jdimred.tuning(limit_blas=limited):
        usual = blas_threads()
        blocks.over(np.zeros((40_000, 20)), lambda *_: seen.append(blas_threads()))
    assert seen
    assert all(counts == ([1] * len(usual) if limited else usual) for counts in seen)


def test_a_limit_that_holds_for_one_thread_is_set_in_each(monkeypatch):
    """As with MKL, or any BLAS under OpenMP."""

    class Library(threads.threading.local):
        num_threads = 8

        def set_num_threads(self, count):
            self.num_threads = count

    library = Library()
    monkeypatch.setattr(threads, "_blas", lambda: [library])
    with threads.serial_lapack(True):
        assert threads.each(lambda _: library.num_threads, 4, 4) == [1] * 4
    assert library.num_threads == 8


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU has the BLAS route.")
@pytest.mark.parametrize("workers", [1, 3, 96])
def test_any_number_of_cores_keeps_the_blas_route(workers, rng):
    x = rng.standard_normal((6000, 60)) * np.arange(1, 61)
    with jdimred.tuning(workers=workers):
        assert executor.table_for(np.broadcast_to(0.0, (100_000, 8000))) is blas.BlasTable
        found = PCA(3).fit(x)
    close(found.explained_variance_, decomposition.PCA(3).fit(x).explained_variance_)


def test_the_users_caches_are_never_cleared():
    assert not [path for path in PACKAGE.rglob("*.py") if "clear_caches" in path.read_text("utf-8")]


@pytest.mark.parametrize("estimator", [PCA(2), LDA()], ids=["pca", "lda"])
def test_a_small_fit_runs_through_few_files(estimator, rng):
    (x, y), files = labelled(rng, 61, 23), set()
    # A setting of its own makes the fit trace its program, whatever ran before.
    with jdimred.tuning(workers=7):
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            estimator.fit(x, y)
        finally:
            sys.setprofile(None)
    ours = {path.relative_to(PACKAGE) for path in map(Path, files) if path.is_relative_to(PACKAGE)}
    assert Path("_numerics/eigen.py") in ours
    assert len(ours) <= 21, sorted(map(str, ours))
