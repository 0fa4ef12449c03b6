"""Every core function, lowered for accelerators that need not be present."""

import inspect
import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jdimred import core
from jdimred._numerics.tuning import tuning
from tests.helpers import ROOT
from tests.methods import METHODS, Method

_CORE_PAGE = ROOT / "docs/core.md"
_LARGE = {
    "lda-svd": Method(core.lda, {"n_classes": 3, "solver": "svd"}),
    "factor-bartlett": Method(
        core.factor, {"n_components": 2, "pairwise": True, "scores": "bartlett"}
    ),
    "pca-tiled": Method(core.pca, {"n_components": 4}, shape=(40_000, 1000)),
    "pca-sampled": Method(core.pca, {"n_components": 4}, shape=(9000, 6000)),
    "pca-gaps": Method(core.pca, {"n_components": 2, "missing": "em"}),
    "scaler-gaps": Method(core.scaler, {"skip_nan": True}),
    "kernel-pca-landmarks": Method(core.kernel_pca, {"n_components": 2, "n_landmarks": 9}),
    "lda-many-classes": Method(core.lda, {"n_classes": 9}, {"shrinkage": 0.0}),
    "gda-precomputed": Method(core.gda, {"n_classes": 3, "kernel": "precomputed"}, shape=(9, 9)),
}


def miscompiled(text):
    """Sums over the product of two broadcast arrays, and products with a constant matrix."""
    found, kinds = [], {}
    for name, operation, rest in re.findall(r"(%\w+) = (?:stablehlo\.)?(\w+)(.*)", text):
        operands = [kinds.get(operand) for operand in re.findall(r"%\w+", rest)]
        sizes = [_size(tensor) for tensor in re.findall(r"tensor<(\w+)>", rest)]
        if operation == "reduce" and operands[0] == "outer" and "stablehlo.add" in rest:
            found.append(f"{name} = reduce{rest}")
        if operation == "dot_general" and operands[1] == "constant":
            found.append(f"{name} = dot_general{rest}")
        grows = operation == "broadcast_in_dim" and 1 < sizes[0] < sizes[-1]
        outer = operation == "multiply" and operands == ["broadcast"] * 2 and "xf" in rest
        kinds[name] = "broadcast" if grows else "outer" if outer else None
        if operation == "broadcast_in_dim" and re.search(r"dims = \[\].*-> tensor<\d+x\d+x", rest):
            kinds[name] = "constant"
    return found


def _size(tensor):
    return math.prod(map(int, re.findall(r"(\d+)x", tensor)))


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
    return found + miscompiled(text) + re.findall(r"stablehlo\.(?:send|recv|infeed|outfeed)", text)


@pytest.fixture(scope="module", params=["cuda", "tpu"])
def platform(request):
    """Trace as on that device, whose block sizes and solvers differ from a CPU's."""
    with tuning(platform=request.param.replace("cuda", "gpu")):
        yield request.param


def compiled_functions(module):
    """Those that the module offers as its own, wherever in its package they are written."""
    homes = (module.fit.__module__, "jdimred.core._bayes", "jdimred.core.pls", "jdimred.core.lda")
    return {
        name: function
        for name, function in vars(module).items()
        if hasattr(function, "lower")
        and callable(function)
        and function.__module__.startswith(homes)
        and name[0] != "_"
    }


def everything(method, x, y, weights):
    """The result of each public function of the method's module, by name."""
    model = method.fit(x, y, weights)
    given = {"model": model, "count": 1, "x": x, "z": method.module.transform(model, x)}
    results = {"fit": model}
    for name, function in compiled_functions(method.module).items():
        settings = {"n_components": 2} if method.module is core.factor else {}
        settings |= {"n_targets": 1} if "n_targets" in method.static else {}
        settings |= {"n_components": 1} if method.module is core.cca else {}
        if name == "fit_moments":
            summary = core.moments.fit(x, y, n_classes=3, by_class=method.module is core.qda)
            results[name] = function(core.moments.merge(summary, summary), **settings)
        elif name == "fit_correlation":
            results[name] = function(core.correlation.fit(x).matrix, 100, **settings)
        elif name != "fit":
            needed = [
                own
                for own in inspect.signature(function).parameters.values()
                if own.default is own.empty
            ]
            if all(own.name in given for own in needed):
                results[name] = function(*(given[own.name] for own in needed))
    return results


def shapes_for(method):
    vectors = (jax.ShapeDtypeStruct(method.shape[:1], kind) for kind in (np.int32, np.float32))
    return jax.ShapeDtypeStruct(method.shape, np.float32), *vectors


def test_every_documented_function_is_covered():
    covered = {}
    for method in METHODS.values():
        package, _, name = method.module.fit.__module__.rpartition(".")
        if package == "jdimred.core" and name not in covered:
            covered[name] = set(jax.eval_shape(partial(everything, method), *shapes_for(method)))
    assert all({"fit", "transform"} <= functions for functions in covered.values())
    assert covered.keys() >= {"scaler", "pca", "svd", "kernel_pca", "lda", "gda", "factor", "qda"}
    for modules, functions in re.findall(r"^\| (`.*`) \| (.*) \|$", _CORE_PAGE.read_text(), re.M):
        for module in covered.keys() & set(re.findall(r"`(\w+)`", modules)):
            # `projection` is not compiled, and `transform` calls it.
            assert set(re.findall(r"`(\w+)`", functions)) - {"projection"} <= covered[module]


def test_a_fault_planted_in_a_package_is_found(platform, monkeypatch):
    monkeypatch.setattr("jdimred.core.pca.inner", lambda a, b: a @ b.T)
    # A shape of its own, so that no other test's trace is used, and none uses this one.
    method = Method(core.pca, {"n_components": 2}, shape=(17, 6))
    assert faults(partial(everything, method), platform, *shapes_for(method))


@pytest.mark.parametrize("name", METHODS | _LARGE)
@pytest.mark.usually("^(cuda-(pca|lda|gda|pls|cca|Redundancy)|tpu-(pca|lda|factor))$")
def test_full_precision_no_float64_and_no_callback(name, platform):
    method = (METHODS | _LARGE)[name]
    assert not faults(partial(everything, method), platform, *shapes_for(method))


@pytest.mark.exhaustive
def test_rotations_diagnostics_and_folds(platform):
    def functions(x):
        found, checks = core.correlation.fit(x), core.diagnostics
        gappy = core.correlation.fit(x, pairwise=True)
        return (
            [
                core.rotation.rotate(x, method=method)
                for method in core.rotation.METHODS
                if method not in core.rotation.WITH_TARGET
            ],
            core.rotation.rotate(x, method="target", target=x),
            [check(found) for check in (checks.vif, checks.kmo, checks.bartlett_sphericity)],
            core.folds.lda_leave_one_out(x, jnp.arange(30) % 2, n_classes=2),
            core.folds.without_each(jax.vmap(core.moments.fit)(x.reshape(3, 10, 3))),
            core.folds.reweighted(x, None, x.T**2),
            core.metrics.roc_auc(x[:, 0] > 0, x),
            core.reliability.of_items(core.polychoric.fit(x)),
            core.folds.pls_leave_one_out(x, x, n_components=2),
            core.cca.cka(x[None], x[None]),
            checks.parallel_analysis(found, jax.random.key(0), n_samples=30, factors=True),
            checks.parallel_analysis(gappy, jax.random.key(0), n_samples=30, observed=x > 0),
            checks.bartlett_sphericity(gappy),
        )

    assert not faults(functions, platform, jax.ShapeDtypeStruct((30, 3), np.float32))


@pytest.mark.parametrize(
    "offender",
    [
        lambda x: x @ x,
        lambda x: jnp.matmul(x, x, precision="high"),
        lambda x: x + np.ones(3),
        lambda x: jnp.sum(x * x[:, None], axis=2),
        lambda x: jnp.matmul(x, jnp.ones_like(x), precision="highest"),
        lambda x: jax.pure_callback(np.sin, x, x),
    ],
)
def test_the_check_finds_each_fault(offender):
    assert faults(offender, "cuda", jax.ShapeDtypeStruct((3, 3), np.float32))
