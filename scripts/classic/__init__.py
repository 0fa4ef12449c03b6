"""The classic cases. Each prints its figures of merit and draws a picture.

python3 run.py script classic.iris [--out FOLDER]
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure


def panels(count, width=5.2):
    return Figure((width * count, 4.2), layout="constrained").subplots(1, count, squeeze=False)[0]


def run(study, description, takes_a_file=False):
    """Call ``study``, which gives its results by name and a figure, and show both."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("build/figures"), metavar="FOLDER")
    if takes_a_file:
        parser.add_argument("file", nargs="?", type=Path, help="the real data")
    given = vars(parser.parse_args())
    picture = given.pop("out") / f"{Path(study.__code__.co_filename).stem}.png"
    results, figure = study(**given)
    for name, value in results.items():
        print(f"{name}: {value:.3f}")
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=150)
    print(f"The figure is {picture}")
