"""Time one contender's imports, and then its first fit, in this fresh process."""

import pickle
import sys
import time
from importlib import import_module
from pathlib import Path

_SCIKIT_LEARN = "decomposition discriminant_analysis ensemble feature_selection kernel_ridge"
_OTHERS = {"intelex": "sklearnex", "openTSNE": "openTSNE", "umap": "umap", "MNE": "mne.decoding"}


def main(case_name, contender_name, path):
    x, y = pickle.loads(Path(path).read_bytes())
    start = time.perf_counter()
    from benchmarks import by_hand
    from benchmarks.catalogue import CASES

    case = next(case for case in CASES if case.name == case_name)
    gpu = by_hand.gpu_libraries() if contender_name.startswith(("PyTorch", "CuPy")) else []
    if contender_name == "jdimred":
        package = import_module("jdimred")
        [getattr(package, name) for name in package.__all__]
    else:
        modules = [f"sklearn.{name}" for name in _SCIKIT_LEARN.split()]
        modules += [module for word, module in _OTHERS.items() if word in contender_name]
        [*map(import_module, modules)]
    imported = time.perf_counter()
    next(one for one in case.contenders(gpu) if one.name == contender_name).run(x, y)
    print(imported - start, time.perf_counter() - imported)


if __name__ == "__main__":
    main(*sys.argv[1:])
