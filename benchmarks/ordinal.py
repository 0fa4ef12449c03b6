"""The polychoric matrix of bfi's 25 items, and 1000 refits of its five-factor model."""

import pandas as pd

import jdimred
from benchmarks.real import once, seconds
from benchmarks.real_tables import FOLDER

if __name__ == "__main__":
    x = pd.read_csv(FOLDER / "bfi.csv").filter(regex=r"^[ACENO]\d$").dropna().to_numpy(float)
    jdimred.polychoric(x)
    print(f"The matrix: {seconds(lambda: jdimred.polychoric(x)):.3f} s")
    model = jdimred.FactorAnalysis(5, correlation="polychoric", rotation="oblimin")
    print(f"1000 refits: {once(lambda: jdimred.bootstrap(model, x, n_resamples=1000))[1]:.1f} s")
