"""Time-resolved decoding beside MNE."""

from functools import partial

import numpy as np

from benchmarks.cases import OURS, Case, Contender

_N_PERMUTATIONS = 1000


def epochs(n_times=150, n_trials=240, n_channels=32):
    """Two classes that part for a while, in noise that is smooth in time. Time comes first."""
    rng = np.random.default_rng(0)
    y, noise = rng.permutation(n_trials) % 2, rng.standard_normal((n_times, n_trials, n_channels))
    noise = sum(np.roll(noise, shift, axis=0) for shift in range(5)) / 5**0.5
    bump = np.exp(-((np.linspace(-3, 3, n_times)) ** 2))[:, None, None]
    xs = (noise + bump * y[:, None] * rng.standard_normal(n_channels) / 3).astype(np.float32)
    return xs, y, xs[:, :0], None


def _sliding(xs, y):
    from jdimred import LDA, Batched, cross_validate

    return cross_validate(Batched(LDA()), xs, y, scoring="roc_auc").mean_score


def _generalizing(xs, y):
    from jdimred import LDA, cross_decode

    return cross_decode(LDA(), xs, y, scoring="roc_auc").mean_score


def _permuted(xs, y):
    from jdimred import LDA, Batched, permutation_test

    return permutation_test(Batched(LDA()), xs, y, _N_PERMUTATIONS, scoring="roc_auc").score


def _mne(kind, jobs, xs, y):
    from mne import decoding
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    inner = LinearDiscriminantAnalysis(solver="lsqr")
    model = getattr(decoding, kind)(inner, scoring="roc_auc", n_jobs=jobs, verbose=False)
    return decoding.cross_val_multiscore(model, xs.transpose(1, 2, 0), y, verbose=False).mean(0)


def _contenders(ours, kind, gpu):
    peers = [Contender(f"MNE, n_jobs={n}", "peers", partial(_mne, kind, n)) for n in (1, -1)]
    return [Contender(OURS, OURS, ours), *peers]


def _case(name, title, ours, kind, target):
    judge = ("mean AUC", lambda *tables: np.mean, 1e-5, {"peers": target})
    return Case(
        name, f"{title}, 150 x (240 x 32)", epochs, partial(_contenders, ours, kind), *judge
    )


CASES = [
    _case("sliding", "AUC at each time", _sliding, "SlidingEstimator", 20),
    _case("generalizing", "AUC at every pair of times", _generalizing, "GeneralizingEstimator", 10),
    _case(
        "permuted_times",
        "1000 permutations at each time, against one run",
        _permuted,
        "SlidingEstimator",
        300 / _N_PERMUTATIONS,
    ),
]
