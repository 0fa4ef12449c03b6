"""`jdimred tune`, on small tables and a clock that the tests set."""

import json
from types import SimpleNamespace

import jax
import pytest
from typer.testing import CliRunner

from jdimred import LDA
from jdimred._numerics import tuning
from jdimred._numerics.tuning import current
from jdimred.cli import tuner
from jdimred.cli.commands import app


def forget():
    tuning.stored.cache_clear()
    tuning._profile.cache_clear()


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("JDIMRED_CACHE", str(tmp_path))
    forget()
    yield tuning.tuning_file(jax.local_devices()[0])
    forget()


def run(command):
    return CliRunner().invoke(app, command).output


def test_the_quickest_accurate_candidate_is_stored_and_used(path, monkeypatch):
    seconds, clock = {11: 2, 12: 0.99, 13: 0.5, 14: 0.7, 15: 0.1}, SimpleNamespace(now=0)
    fitter = tuner._fitter

    def planted(work, dtype):
        coef = fitter(work, dtype)().coef_

        def fit():
            clock.now += seconds.get(current().krylov_blocks, 1)
            error = 1e-4 * (current().krylov_blocks == 15)
            return SimpleNamespace(coef_=coef * (1 + error))

        return fit

    trial = tuner.Trial("krylov_blocks", tuple(seconds), (tuner.Work(LDA(), (60, 5), False),))
    monkeypatch.setattr(tuner, "trials", lambda platform: [trial])
    monkeypatch.setattr(tuner, "_fitter", planted)
    monkeypatch.setattr(tuner, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    verdicts = [line.split(", ")[1] for line in run("tune").splitlines()[:5]]
    assert verdicts == ["not quicker", "not quicker", "quicker", "quicker", "less accurate"]
    assert json.loads(path.read_text()) == {"krylov_blocks": 13}
    forget()
    assert current().krylov_blocks == 13
    assert "krylov_blocks=13" in run("info")
    with tuning.tuning(platform="tpu"):
        assert current().krylov_blocks != 13


@pytest.mark.parametrize("platform", tuning.PROFILES)
def test_every_candidate_can_be_stored(platform, path):
    changes = {trial.field: trial.candidates[0] for trial in tuner.trials(platform)}
    assert all(getattr(tuning.PROFILES[platform], name) != own for name, own in changes.items())
    path.write_text(json.dumps(changes))
    forget()
    assert changes.items() <= vars(current()).items()


@pytest.mark.parametrize("text", ["{", "[1]", '{"tile_bytes": "big"}', '{"unknown": 1}'])
def test_a_damaged_file_costs_a_warning(text, path):
    path.write_text(text)
    forget()
    with pytest.warns(UserWarning, match="jdimred tune"):
        assert current().tile_bytes == tuning.PROFILES[current().platform].tile_bytes


def test_without_a_cache_there_is_nothing_to_tune(monkeypatch):
    monkeypatch.setenv("JDIMRED_CACHE", "off")
    assert "nowhere to keep" in run("tune")
    assert "the defaults" in run("info")
