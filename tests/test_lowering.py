"""Every core function, lowered for accelerators that need not be present."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdimred import core
from jdimred._numerics import hardware
from tests.methods import METHODS, Method

_LARGE = {
    "pca-tiled": Method(core.pca, {"n_components": 4}, shape=(40_000, 1000)),
    "pca-sampled": Method(core.pca, {"n_components": 4}, shape=(9000, 6000)),
    "pca-gaps": Method(core.pca, {"n_components": 2, "missing": "em"}),
    "scaler-gaps": Method(core.scaler, {"skip_nan": True}),
    "kernel-pca-landmarks": Method(core.kernel_pca, {"n_components": 2, "n_landmarks": 9}),
    "lda-many-classes": Method(core.lda, {"n_classes": 9}, {"shrinkage": 0.0}),
    "gda-precomputed": Method(core.gda, {"n_classes": 3, "kernel": "precomputed"}, shape=(9, 9)),
}


def faults(function, platform, *arguments):
    # A TPU never runs with x64 on, and JAX's own rules for it would then use float64.
    with jax.enable_x64(platform != "tpu"):
        traced = jax.jit(function).trace(*arguments)
        if callbacks := re.findall(r"\w*callback\w*\[|debug_print", str(traced.jaxpr)):
            return callbacks
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [
        line for line in text.splitlines() if re.search(r"stablehlo\.(dot|conv\w*) ?[(%_]", line)
    ]
    found = [line for line in products if "dot" in line and "[HIGHEST, HIGHEST]" not in line]
    # With x64 on, a Python number is a float64 scalar until it meets an array.
    found += re.findall(r"tensor<[\dx]+xf64>|stablehlo\.(?!con|broadcast)\w+ .*f64.*", text)
    return found + re.findall(r"stablehlo\.(?:send|recv|infeed|outfeed)", text)


@pytest.fixture(scope="module", params=["cuda", "tpu"])
def platform(request):
    """Trace as on that device, whose block sizes and solvers differ from a CPU's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "platform", lambda: request.param.replace("cuda", "gpu"))
        jax.clear_caches()
        yield request.param
    jax.clear_caches()


def everything(method, x, y, weights):
    """Call each public function of the method's module."""
    model = method.fit(x, y, weights)
    given = {"model": model, "x": x, "z": method.module.transform(model, x)}
    results = [model]
    for name, function in vars(method.module).items():
        own = getattr(function, "__module__", None) in (
            method.module.__name__,
            "jdimred.core._bayes",
        )
        if not own or not hasattr(function, "lower") or name.startswith("_") or name == "fit":
            continue
        settings = {"n_components": 2} if method.module is core.factor else {}
        if name == "fit_moments":
            summary = core.moments.fit(x, y, n_classes=3)
            results.append(function(core.moments.merge(summary, summary), **settings))
        elif name == "fit_correlation":
            results.append(function(core.correlation.fit(x).matrix, 100, **settings))
        else:
            results.append(function(*(given[p] for p in inspect.signature(function).parameters)))
    return results


@pytest.mark.parametrize("name", METHODS | _LARGE)
def test_full_precision_no_float64_and_no_callback(name, platform):
    method = (METHODS | _LARGE)[name]
    x = jax.ShapeDtypeStruct(method.shape, np.float32)
    y, weights = (jax.ShapeDtypeStruct(method.shape[:1], kind) for kind in (np.int32, np.float32))
    assert not faults(lambda *data: everything(method, *data), platform, x, y, weights)


def test_rotations_diagnostics_and_folds(platform):
    def functions(x):
        found, checks = core.correlation.fit(x), core.diagnostics
        return (
            [core.rotation.rotate(x, method=method) for method in core.rotation.METHODS],
            [check(found) for check in (checks.vif, checks.kmo, checks.bartlett_sphericity)],
            core.folds.lda_leave_one_out(x, jnp.arange(30) % 2, n_classes=2),
            core.folds.without_each(jax.vmap(core.moments.fit)(x.reshape(3, 10, 3))),
            core.folds.reweighted(x, None, x.T**2),
            checks.parallel_analysis(found, jax.random.key(0), n_samples=30, factors=True),
        )

    assert not faults(functions, platform, jax.ShapeDtypeStruct((30, 3), np.float32))


@pytest.mark.parametrize(
    "offender",
    [
        lambda x: x @ x,
        lambda x: jnp.matmul(x, x, precision="high"),
        lambda x: x + np.ones(3),
        lambda x: jax.pure_callback(np.sin, x, x),
    ],
)
def test_the_check_finds_each_fault(offender):
    assert faults(offender, "cuda", jax.ShapeDtypeStruct((3, 3), np.float32))
