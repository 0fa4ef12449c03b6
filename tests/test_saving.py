import json
import os
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedKFold
from sklearn.pipeline import make_pipeline

import jdimred
from jdimred import GDA, PCA
from jdimred.io import load, save, saved
from jdimred.io.saved import values as names
from scripts.write_fixtures import CASES, FOLDER, NEW, X, Y, answers
from tests.helpers import close

CURRENT = FOLDER / f"version-{len(saved.UPGRADES) + 1}"
FIXTURES = [path for path in sorted(FOLDER.glob("*/*.npz")) if ".answers" not in path.name]


def manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(saved.MANIFEST))


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            is_manifest = name == saved.MANIFEST
            new.writestr(name, change(old.read(name).decode()) if is_manifest else old.read(name))
    return target


def stored_names(node):
    """Each of jdimred's classes in a manifest, alone and with each name that is stored for it."""
    found = set()
    if isinstance(node, dict) and "scikit-learn" not in node:
        if isinstance(kind := node.get("record", node.get("estimator")), str):
            parts = (node.get(part, ()) for part in ("fields", "settings", "attributes", "state"))
            found = {kind} | {f"{kind}.{name}" for part in parts for name in part}
        node = list(node.values())
    return found.union(*map(stored_names, node)) if isinstance(node, list) else found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}-{path.stem}")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_file_of_every_version_gives_the_answers_it_gave_then(fixture):
    found = answers(load(fixture))
    with np.load(fixture.with_suffix(".answers.npz")) as expected:
        assert "transform" in expected
        for name, value in expected.items():
            if value.dtype.kind == "f":
                # A new row descends to its place in a map, by steps that rounding can change.
                descends = name == "transform" and "embedding_" in found
                close(found[name], value, 0.05 if descends else 1e-5)
            else:
                np.testing.assert_array_equal(found[name], value, name)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usually("^(PCA|Linear|PLS|Batched$)")
def test_a_fresh_fit_is_stored_whole_and_as_the_fixture_was(case, path):
    model = CASES[case]()
    save(model, path)
    changed = stored_names(manifest(path)) ^ stored_names(manifest(CURRENT / f"{case}.npz"))
    assert not changed, "The format has changed: see 'Changing the format' in docs/saving.md."
    restored = load(path)
    assert type(restored) is type(model)
    assert vars(restored).keys() == vars(model).keys() - {"_device"}
    np.testing.assert_equal(answers(restored), answers(model))


def test_every_estimator_and_record_has_a_name_and_a_fixture():
    public = [getattr(jdimred, name) for name in jdimred.__all__]
    estimators = {own for own in public if isinstance(own, type) and issubclass(own, BaseEstimator)}
    assert estimators <= set(names.estimators().values())
    stored = set().union(*(stored_names(manifest(own)) for own in FIXTURES))
    assert not {own.__name__ for own in estimators} - stored
    assert {name for name in stored if "." not in name} <= {*names.estimators(), *names.records()}


def test_the_file_is_a_plain_npz_that_names_no_module():
    with np.load(CURRENT / "PCA.npz", allow_pickle=False) as arrays:
        close(arrays["PCA.model_.mean"], X.mean())
    assert not [own for own in FIXTURES if "jdimred." in json.dumps(manifest(own))]


def test_a_model_fitted_on_a_device_keeps_its_float64(path):
    with jax.enable_x64():
        model = PCA(2).fit(jnp.asarray(X + 1e9))
    save(model, path)
    assert isinstance(load(path).mean_, np.ndarray)
    close(load(path).mean_, X.mean() + 1e9, 1e-14)


def test_settings_of_every_kind_survive_without_a_fit(path):
    model = GDA(np.int64(1), gamma=jnp.ones(4), coef0=-np.inf, priors={1: (None, [True])})
    model.set_params(random_state=np.random.RandomState(3)).set_output(transform="pandas")
    save(model, path)
    restored = load(path)
    assert restored.priors == {1: (None, [True])}
    assert (restored.n_components, restored.coef0, restored.gamma.sum()) == (1, -np.inf, 4)
    assert restored.random_state.rand() == model.random_state.rand()
    restored.set_params(priors=None, coef0=1.0, gamma=None, random_state=None, n_components=None)
    assert restored.fit_transform(X, Y).index.equals(X.index)


def test_code_is_stored_by_name_only(path):
    def kernel(a, b):
        return (a @ b.T) ** 2

    model = GDA(kernel=kernel).fit(X, Y)
    with pytest.raises(TypeError, match=r"\.kernel is a function.*code="):
        save(model, path)
    save(model, path, code={"square": kernel})
    with pytest.raises(ValueError, match="without its 'square'"):
        load(path)
    close(load(path, code={"square": kernel}).transform(NEW), model.transform(NEW))


@pytest.mark.parametrize("inner", [LogisticRegression(), RandomForestClassifier(3, random_state=0)])
def test_objects_of_scikit_learn_around_and_inside_a_selector(inner, path):
    selector = jdimred.RFE(inner, cv=RepeatedKFold(n_splits=2, n_repeats=1, random_state=1))
    model = make_pipeline(jdimred.StandardScaler(), selector).fit(X, Y)
    save(model, path)
    assert repr(load(path)) == repr(model)
    np.testing.assert_array_equal(load(path).predict_proba(NEW), model.predict_proba(NEW))


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left")

    save(PCA(1), path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save(PCA(2), path)
    assert list(path.parent.iterdir()) == [path]
    assert load(path).n_components == 1


def test_a_damaged_file_is_refused_or_unharmed(path):
    whole = (CURRENT / "StandardScaler.npz").read_bytes()
    for size in range(2, len(whole), 97):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut short or damaged"):
            load(path)
    for at in range(2, len(whole), 13):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            save(load(path), path)
        except ValueError:
            continue
        assert manifest(path)["estimator"] == manifest(CURRENT / "StandardScaler.npz")["estimator"]
        close(load(path).scale_, X.std(ddof=0))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": "jdimred"', '"format": "other"', "not a model saved by jdimred"),
        ('"version": ', '"version": 9', r"format version 9\d+, from jdimred.*upgrade"),
        ('"PCAModel"', '"os.system"', "'os.system', which this version of jdimred lacks"),
        ('"mean":', '"middle":', "damaged manifest"),
    ],
)
def test_a_foreign_or_newer_manifest_is_refused(old, new, message, path):
    with pytest.raises(ValueError, match=message):
        load(rewritten(CURRENT / "PCA.npz", path, lambda text: text.replace(old, new)))


def test_other_files_are_not_taken_for_models(path):
    for write in (lambda: np.savez(path, x=X), lambda: X.to_pickle(path), path.touch):
        path.unlink(missing_ok=True)
        write()
        with pytest.raises(ValueError, match="not a model saved by jdimred"):
            load(path)


def test_an_older_version_goes_through_the_upgrades(monkeypatch):
    def upgrade(manifest, arrays):
        manifest["estimator"]["settings"]["tol"] = 0.25

    monkeypatch.setattr(saved, "UPGRADES", [*saved.UPGRADES, upgrade])
    assert load(CURRENT / "PCA.npz").tol == 0.25
