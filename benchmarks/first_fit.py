"""Seconds for the first fit after import, each in a fresh process.

The questionnaire is synthetic, with the shape of the complete rows of R's bfi.
"""

import subprocess
import sys
import time

_FITS = {
    "PCA of iris": ("PCA", {}),
    "LDA of iris": ("LDA", {}),
    "GDA of iris": ("GDA", {}),
    "5 factors of 2436 x 25": ("FactorAnalysis", {"n_components": 5}),
    "5 factors of 2436 x 25, oblimin": (
        "FactorAnalysis",
        {"n_components": 5, "rotation": "oblimin"},
    ),
}


def first_fit(title):
    from sklearn.datasets import load_iris

    import jdimred
    from benchmarks.data import questionnaires

    name, settings = _FITS[title]
    x, y = load_iris(return_X_y=True)
    if "iris" not in title:
        x, y = questionnaires(1, 2436, 25, 5)[0][0].astype(float), None
    estimator = getattr(jdimred, name)(**settings)
    start = time.perf_counter()
    estimator.fit(x, y)
    print(f"{title}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        first_fit(sys.argv[1])
    else:
        for title in _FITS:
            subprocess.run([sys.executable, "-m", "benchmarks.first_fit", title], check=True)
