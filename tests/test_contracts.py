"""What every core method promises."""

import inspect
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdimred._numerics.models import FATAL, Status
from jdimred.core import factor, gda, lda, moments, pca, scaler, svd
from tests.helpers import ROOT, close, close_trees, labelled, with_spectrum
from tests.methods import METHODS, Method

# Each method with its default solver.
PLAIN = "^(?!pca-|lda-|gda-|factor-|Sparse)"


@pytest.fixture(params=METHODS)
def method(request):
    return METHODS[request.param]


@pytest.fixture
def data(method, rng):
    return labelled(rng, *method.shape)


@pytest.mark.usefixtures("x64")
class TestInFloat64:
    @pytest.mark.usually("^(scaler|pca|lda|gda|pls|cca|Redundancy)$")
    def test_vmap_equals_a_loop_and_a_bad_member_stays_alone(self, method, rng):
        xs, ys = map(np.stack, zip(*(labelled(rng, *method.shape) for _ in range(3)), strict=True))
        xs[1, 2, 3] = np.inf if method.static.get("pairwise") else np.nan
        weights = np.ones(ys.shape)
        models = jax.vmap(method.fit)(xs, ys, weights)
        assert (models.status & ~Status.HEYWOOD).tolist() == [0, Status.NON_FINITE, 0]
        members = [jax.tree.map(lambda leaf, i=i: leaf[i], models) for i in range(3)]
        assert all(np.isnan(answer).all() for answer in method.answers(members[1], xs[0]))
        for i in (0, 2):
            close_trees(members[i], method.fit(xs[i], ys[i], weights[i]))

    @pytest.mark.usually(PLAIN)
    def test_weights_are_repeats_and_zero_is_absence(self, method, data, rng):
        x, y = data
        counts = rng.integers(0, 3, len(x))
        counts[:4] = [0, 0, 1, 2]
        spoiled, labels = x.copy(), y.copy()
        spoiled[0], spoiled[1], labels[0] = np.nan, 1e300, -7
        weighted = method.fit(spoiled, labels, counts.astype(float))
        repeated = method.fit(np.repeat(x, counts, 0), np.repeat(y, counts))
        assert weighted.status == repeated.status
        assert not weighted.status & FATAL
        close_trees(method.answers(weighted, x), method.answers(repeated, x), 1e-8)

    @pytest.mark.parametrize(
        ("weight", "flag"), [(-1.0, Status.BAD_WEIGHTS), (np.nan, Status.BAD_WEIGHTS), (0, FATAL)]
    )
    def test_bad_weights_are_flagged(self, method, data, weight, flag):
        assert method.fit(*data, np.full(len(data[0]), float(weight))).status & flag

    def test_a_new_real_setting_compiles_nothing(self, method, data, compilations):
        # Where there is no real setting, the weights stand for one.
        weights = np.ones(len(data[0]))
        method.fit(*data, weights)
        compilations.clear()
        method.fit(*data, 2 * weights, **{name: value / 2 for name, value in method.real.items()})
        assert not compilations

    @pytest.mark.usually("^(scaler|pca|lda|factor|pls|Redundancy)$")
    def test_gradient_equals_finite_differences(self, method, data, rng):
        x, y = data
        weights = rng.uniform(1, 2, len(x))
        probes = [
            rng.standard_normal(a.shape) for a in method.answers(method.fit(x, y, weights), x)
        ]

        def loss(table, weights):
            answers = method.answers(method.fit(table, y, weights), x)
            return sum(jnp.sum(a * b) for a, b in zip(answers, probes, strict=True))

        # Steps well above the tolerance at which iterative fits stop.
        steps = (2e-5 * rng.standard_normal(x.shape), 2e-5 * rng.standard_normal(len(x)))
        slopes = jax.jit(jax.grad(loss, (0, 1)))(x, weights)
        rise = loss(x + steps[0], weights + steps[1]) - loss(x - steps[0], weights - steps[1])
        close(sum(np.sum(a * b) for a, b in zip(slopes, steps, strict=True)), rise / 2, 1e-4)

    @pytest.mark.usually(PLAIN)
    def test_float32_stays_float32(self, method, data):
        x, y = data
        narrow = method.fit(x.astype(np.float32), y, **dict.fromkeys(method.real.keys() & {"tol"}))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow)} <= {"float32", "int32", "bool"}
        answers = method.answers(narrow, x.astype(np.float32))
        assert all(answer.dtype == np.float32 for answer in answers)
        close_trees(answers, method.answers(method.fit(x, y, np.ones(len(x))), x), 2e-3)


def test_wrong_shapes_raise(method, data):
    x, y = data
    with pytest.raises(ValueError, match="rows, columns"):
        method.fit(x[0], y)
    with pytest.raises(ValueError, match="weights must have shape"):
        method.fit(x, y, np.ones(3))
    with pytest.raises(ValueError, match="columns"):
        method.answers(jax.eval_shape(method.fit, x, y), x[:, 1:])


def _faulty(fit, transform=scaler.transform, **real):
    return Method(SimpleNamespace(fit=fit, transform=transform), real=real)


def _hides_nan(x, weights):
    return scaler.fit(jnp.nan_to_num(x), weights=weights)


def _counts_rows_once(x, weights):
    return scaler.fit(x, weights=weights if weights is None else weights > 0)


def _forgives_weights(x, weights):
    return scaler.fit(x, weights=jnp.abs(weights))


@partial(jax.jit, static_argnames="shift")
def _has_a_static_number(x, weights, shift):
    return scaler.fit(x + shift, weights=weights)


def _stops_the_gradient(x, weights):
    return scaler.fit(x, weights=jax.lax.stop_gradient(weights))


def _widens(x, weights):
    return scaler.fit(x, weights=weights, dtype=jnp.float64)


def _takes_any_shape(x, weights):
    return scaler.fit(jnp.atleast_2d(x), weights=weights)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("contract", "faulty"),
    [
        (TestInFloat64().test_vmap_equals_a_loop_and_a_bad_member_stays_alone, _faulty(_hides_nan)),
        (TestInFloat64().test_weights_are_repeats_and_zero_is_absence, _faulty(_counts_rows_once)),
        (TestInFloat64().test_bad_weights_are_flagged, _faulty(_forgives_weights)),
        (
            TestInFloat64().test_a_new_real_setting_compiles_nothing,
            _faulty(_has_a_static_number, shift=1.0),
        ),
        (TestInFloat64().test_gradient_equals_finite_differences, _faulty(_stops_the_gradient)),
        (TestInFloat64().test_float32_stays_float32, _faulty(_widens)),
        (test_wrong_shapes_raise, _faulty(_takes_any_shape)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_contract_catches_a_planted_fault(contract, faulty, rng, compilations):
    def run(method):
        given = {"method": method, "data": labelled(rng, 40), "rng": rng}
        given |= {"compilations": compilations, "weight": -1.0, "flag": Status.BAD_WEIGHTS}
        contract(*(given[name] for name in inspect.signature(contract).parameters))

    run(METHODS["scaler"])
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run(faulty)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("count", [1, 3])
def test_axes_that_tie_have_no_derivative_and_say_so(count, rng):
    white = with_spectrum(rng, 60, 4, np.ones(4))[0]
    assert pca.fit(white, n_components=count, whiten=True).status == Status.TIED
    assert svd.fit(white, n_components=count).status == Status.TIED
    assert pca.fit(white * [4, 3, 2, 1], n_components=count).status == 0


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("module", [scaler, pca, lda, factor])
@pytest.mark.usually("lda|pca")
def test_merged_chunks_equal_the_single_fit(module, rng):
    x, y = labelled(rng, 90)
    order = np.argsort(y, kind="stable")
    x, y = x[order] + 1e6, y[order]
    parts = [moments.fit(x[at : at + 30], y[at : at + 30], n_classes=3) for at in (60, 0, 30)]
    settings = {"n_components": 1} if module is factor else {}
    merged = module.fit_moments(moments.merge(moments.merge(*parts[:2]), parts[2]), **settings)
    single = module.fit(x, y, n_classes=3) if module is lda else module.fit(x, **settings)
    close(module.transform(merged, x), module.transform(single, x), 1e-8)


def test_merging_survives_an_outlier_and_an_empty_part(rng):
    x = rng.standard_normal((60, 2)).astype(np.float32) * np.float32([1, 1e-25])
    x[0, 0] = 999999999
    empty = moments.fit(x[:30], weights=np.zeros(30))
    merged = moments.merge(moments.merge(empty, moments.fit(x[:30])), moments.fit(x[30:]))
    np.testing.assert_allclose(merged.std(60), x.std(0, dtype=float), rtol=1e-5)


@pytest.mark.parametrize(
    ("fit", "flag"),
    [
        (lambda x, y: pca.fit(x, weights=np.full(60, 1 / 60)), Status.TOO_LITTLE_WEIGHT),
        (lambda x, y: pca.fit(x * 1e25), Status.OUT_OF_RANGE),
        (lambda x, y: pca.fit(x + 1e7), Status.COARSE_COLUMN),
        (lambda x, y: pca.fit(x * np.array([1, 1, 1, 1, 1e-4])), Status.UNRESOLVED),
        (lambda x, y: lda.fit(x, y + 1, n_classes=3), Status.BAD_LABELS),
        (lambda x, y: lda.fit(x, 0 * y, n_classes=3), Status.TOO_FEW_CLASSES),
        (lambda x, y: lda.fit(x, y, n_classes=3, shrinkage=-0.01), Status.BAD_SETTING),
        (lambda x, y: gda.fit(x, y, n_classes=3, gamma=-1.0), Status.BAD_SETTING),
    ],
)
def test_bad_values_set_their_flag(fit, flag, rng):
    assert fit(*labelled(rng)).status & flag


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("scale", [1, 1e8])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.usually("^1-1")
def test_gradient_of_the_top_axis_with_tied_eigenvalues(scale, count):
    half = np.diag(np.sqrt(np.array([5.0, 2, 2]) * 2.5 * scale))
    x = np.concatenate([half, -half])

    def top(table):
        return pca.fit(table, n_components=count).components[0] @ jnp.array([1.0, 2, 3])

    step = np.arange(18.0).reshape(6, 3) ** 2 * 1e-8 * scale**0.5
    close(np.sum(jax.grad(top)(x) * step), (top(x + step) - top(x - step)) / 2, 1e-5)


@pytest.mark.usefixtures("x64")
def test_gradient_in_a_zero_weight_is_that_of_adding_the_row(rng):
    x, _ = labelled(rng)
    weights = np.ones(60)
    weights[0] = 0

    def variance(weights):
        return pca.fit(x, n_components=1, weights=weights).explained_variance[0]

    rise = variance(weights + 1e-7 * (weights == 0)) - variance(weights)
    close(jax.grad(variance)(weights)[0], rise / 1e-7, 1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("name", "setting"), [("lda-shrunk", "shrinkage"), ("gda", "ridge"), ("gda-landmarks", "gamma")]
)
@pytest.mark.usually("^lda")
def test_jvp_in_a_real_setting(name, setting, rng):
    method, (x, y) = METHODS[name], labelled(rng, 40)

    def scores(value):
        return method.module.transform(method.fit(x, y, **{setting: value}), x)

    at = method.real[setting]
    close(jax.jvp(scores, (at,), (1.0,))[1], (scores(at + 1e-6) - scores(at - 1e-6)) / 2e-6, 1e-5)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "name", ["pca", "pca-gram", "lda", "lda-wide", "gda", "gda-landmarks", "factor"]
)
@pytest.mark.usually("^(pca|lda)$")
def test_gradients_are_finite_with_padding_and_dependent_columns(name, rng):
    method = METHODS[name]
    x, y = labelled(rng, *method.shape)
    x[:, 1], x[:, 2] = x[:, 0], x[:, 2] if name == "factor" else 1
    padded, weights = x.copy(), np.arange(len(x)) >= 2
    padded[0] = np.nan

    def loss(table, weights):
        return jnp.sum(method.module.transform(method.fit(table, y, weights), x) ** 3)

    slopes = jax.jit(jax.grad(loss, (0, 1)))(padded, weights * 1.0)
    assert all(np.isfinite(slope).all() and slope.any() for slope in slopes)


def test_a_sweep_can_be_vmapped(rng):
    x, y = labelled(rng)
    fit = partial(lda.fit, x, y, n_classes=3)
    swept = jax.vmap(lambda s: fit(shrinkage=s).scalings)(jnp.array([0.0, 0.5]))
    close(swept, [fit(shrinkage=0.0).scalings, fit(shrinkage=0.5).scalings], 1e-4)


def test_the_core_loads_no_scikit_learn_and_changes_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values); import jdimred.core;"
        "assert 'sklearn' not in sys.modules; from jdimred import PCA;"
        "assert all(jax.config.values[name] == value for name, value in before.items())"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
