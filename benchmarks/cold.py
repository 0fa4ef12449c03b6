"""Time one contender in this fresh process, after its imports."""

import pickle
import sys
import time
from pathlib import Path


def main(case_name, contender_name, path):
    x, y = pickle.loads(Path(path).read_bytes())
    start = time.perf_counter()
    from benchmarks import by_hand
    from benchmarks.catalogue import CASES

    case = next(case for case in CASES if case.name == case_name)
    gpu = by_hand.gpu_libraries() if contender_name.startswith(("PyTorch", "CuPy")) else []
    next(one for one in case.contenders(gpu) if one.name == contender_name).run(x, y)
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
