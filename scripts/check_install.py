"""Install the last commit from a wheel and from a git URL, and run the main job outside the clone.

    python3 run.py script check_install

It downloads the dependencies into a temporary environment, which takes a few minutes.
"""

import json
import os
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIBRARY_ALONE = """
import sys, jdimred, numpy
assert jdimred.__file__.startswith(sys.prefix), jdimred.__file__
x = numpy.random.default_rng(0).random((50, 4))
jdimred.save(jdimred.PCA(2).fit(x), "pca.npz")
assert jdimred.load("pca.npz").transform(x).shape == (50, 2)
"""


def check(folder):
    venv.create(folder / "environment", with_pip=True)
    programs = folder / "environment" / ("Scripts" if os.name == "nt" else "bin")
    environment = {name: own for name, own in os.environ.items() if name != "PYTHONPATH"}
    environment["XDG_CACHE_HOME"] = str(folder / "cache")

    def run(program, *arguments):
        subprocess.run([programs / program, *arguments], check=True, cwd=folder, env=environment)

    def main_job(out):
        run("jdimred", "lda", "iris", "--out", out)
        run("jdimred", "apply", out, "iris", "--out", f"{out}/again")
        summary = json.loads((folder / out / "again/summary.json").read_text())
        assert summary["results"]["accuracy"] == 0.98
        assert (folder / out / "scores.png").exists()

    # Older versions of pip want a host in a URL that follows a name.
    url = "git+" + ROOT.as_uri().replace("file:///", "file://localhost/")
    run("pip", "wheel", "--quiet", "--no-deps", url)
    (wheel,) = folder.glob("*.whl")
    run("pip", "install", "--quiet", "--no-compile", wheel)
    run("python", "-c", LIBRARY_ALONE)
    run("pip", "install", "--quiet", "--no-compile", f"{wheel}[cli]")
    main_job("from-wheel")
    run("pip", "uninstall", "--quiet", "--yes", "jdimred")
    run("pip", "install", "--quiet", f"jdimred[cli] @ {url}")
    main_job("from-git")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))
    print("Both installations work.")
