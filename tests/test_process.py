"""No work is lost, and the process outlives threads, forks, Ctrl-C and huge requests."""

import gzip
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

from jdimred import GDA, LDA, PCA, Batched
from jdimred._tables import threads
from jdimred.core import lda, moments
from jdimred.io import tables
from tests.helpers import ROOT, close


@pytest.mark.parametrize("batched", [False, True])
def test_threads_that_share_a_stream_lose_no_row(batched, rng):
    chunks = rng.standard_normal((40, 50, 4))
    stream = Batched(PCA(2)) if batched else PCA(2)

    def add(chunk):
        return stream.partial_fit(chunk[None] if batched else chunk).n_samples_

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, chunks))
    assert stream.n_samples_ == 2000
    close(np.squeeze(stream.components_), PCA(2).fit(chunks.reshape(-1, 4)).components_)


@pytest.mark.exhaustive
def test_a_matrix_that_cannot_fit_is_refused(rng):
    model = LDA().fit(rng.standard_normal((4, 1_000_000), np.float32), [0, 0, 1, 1])
    with pytest.raises(MemoryError, match="1,000,000 x 1,000,000"):
        _ = model.covariance_


def test_memory_has_no_term_of_rows_times_classes(rng):
    x, y = (jax.ShapeDtypeStruct(*part) for part in (((2_000_000, 16), "f4"), ((2_000_000,), "i4")))
    program = lda.fit.lower(x, y, n_classes=4000).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1 << 29

    x, y = sparse.random_array((12_000, 25), density=0.2, rng=rng), np.arange(12_000) % 4000
    tracemalloc.start()
    try:
        model = LDA().fit(x, y)
        model.predict(x)
        assert tracemalloc.get_traced_memory()[1] < 12_000 * 4000 * 2
    finally:
        tracemalloc.stop()
    close(model.means_[7], x.toarray()[y == 7].mean(axis=0))


def test_many_classes_have_the_moments_of_their_rows(rng):
    x, y, weights = rng.standard_normal((500, 3)), np.arange(500) % 100, rng.integers(1, 4, 500)
    found = moments.fit(x, y, n_classes=100, weights=weights)
    counts = np.bincount(y, weights)
    close(found.counts, counts)
    close(found.means[:, 0], np.bincount(y, weights * x[:, 0]) / counts, 1e-6)


def test_a_class_for_each_row_is_refused_before_any_work(compilations, rng):
    with pytest.raises(ValueError, match="more rows than classes"):
        GDA().fit(rng.standard_normal((12_000, 5)), np.arange(12_000))
    assert not compilations


def test_the_compiler_is_given_no_long_constant_to_fold():
    x = jax.ShapeDtypeStruct((18_000_000, 2), np.float32)
    text = moments.fit.lower(x).as_text()
    assert text.count("optimization_barrier") > moments.fit.lower(
        x, weights=x.update(shape=x.shape[:1])
    ).as_text().count("optimization_barrier")


@pytest.mark.parametrize("blank", ["\n", ",,\r\n", " \n"])
def test_a_flood_of_blank_rows_is_refused(blank, tmp_path):
    path = tmp_path / "table.csv.gz"
    path.write_bytes(gzip.compress(f"a,b,c\n1,2,3\n4,5,7\n{blank * 5_000_000}3,3,3\n".encode(), 1))
    with pytest.raises(ValueError, match="blank rows"):
        tables.read(path)
    path.write_bytes(gzip.compress(f"a,b,c\n1,2,3\n4,5,7\n{blank * 500}3,3,3\n".encode()))
    assert len(tables.read(path).rows) == 3


_FORKS = """
import os, signal, numpy as np, jdimred
x, y = np.random.default_rng(0).random((40, 3)), np.arange(40) % 2
model = jdimred.LDA()

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            work()
            print("done", flush=True)
        except RuntimeError as error:
            print("spawn" in str(error), flush=True)
        os._exit(0)
    os.waitpid(child, 0)

in_child(lambda: jdimred.StandardScaler().fit(x))
model.fit(x, y)
for work in (model.fit, model.partial_fit, lambda x, y: model.predict_proba(x)):
    in_child(lambda: work(x, y))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork here.")
@pytest.mark.exhaustive
def test_a_forked_child_works_or_is_told_to_spawn():
    done = subprocess.run([sys.executable, "-c", _FORKS], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["done", "True", "True", "True"], done.stderr


def test_ctrl_c_at_any_line_leaves_blas_its_threads():
    def counts():
        return [one["num_threads"] for one in threadpool_info() if one["user_api"] == "blas"]

    def interrupt(steps, frame, event, argument):
        if frame.f_code.co_filename == threads.__file__:
            steps[0] -= 1
            if steps[0] == 0:
                raise KeyboardInterrupt
            return partial(interrupt, steps)
        return None

    def is_interrupted(step):
        sys.settrace(partial(interrupt, [step]))
        try:
            with threads.serial_lapack(True):
                pass
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    with threadpool_limits(2):
        usual, step = counts(), 1
        while is_interrupted(step):
            assert (counts(), threads.serial_lapack.is_held) == (usual, False), step
            step += 1
    assert step > 20
