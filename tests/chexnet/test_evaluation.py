import base64
import io
import json
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics as reference

import tfpipe
from tests.support import PYTHON, ROOT, column, mpirun, require_ranks, run, shared
from tfpipe import UsageError, chexnet
from tfpipe.chexnet import run_folder
from tfpipe.chexnet.activation_maps import activation_maps
from tfpipe.chexnet.images import read_grey

SMALL = {"model": "small", "global_batch_size": 16}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.sources, self.descriptions = set(), [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        self.descriptions += [value for name, value in attributes if name == "alt"]

    def handle_data(self, data):
        self.texts.append(data)

    def picture(self, number):
        return io.BytesIO(base64.b64decode(self.sources[number].partition(",")[2]))


def results(folder, split="all"):
    scores = pd.read_csv(folder / "scores.csv", index_col="image", float_precision="round_trip")
    return json.loads((folder / "metrics.json").read_text())[split], scores


def converted_from(frame, images, folder, size=32, **options):
    frame.to_csv(folder.with_suffix(".csv"))
    chexnet.convert(images, folder.with_suffix(".csv"), folder, size=size, **options)
    return folder


@pytest.fixture
def frame(phantoms):
    return pd.read_csv(phantoms[1], index_col=0)


@pytest.mark.ranks
def test_train_on_one_half_and_report_on_the_other(tmp_path):
    require_ranks("horovod")
    images, frame = (
        shared("cxr/images_64"),
        pd.read_csv(shared("cxr/view_labels_64.csv"), index_col=0),
    )
    ours, theirs = (frame[frame["Patient ID"] % 2 == half] for half in (1, 0))
    theirs = theirs.assign(Sex=theirs["Male"].map({0: "F", 1: "M"}), Other=0)
    here = converted_from(ours, images, tmp_path / "here", 64)
    there = converted_from(theirs, images, tmp_path / "there", 64, classes="Other,male=Male,AP")
    model, out = tmp_path / "run", tmp_path / "out"
    train = [ROOT / "scripts/train.py", "--data", here, "--out", model, "--model", "small"]
    train += ["--backend", "horovod", "--weights", "none", "--epochs", 12, "--xla"]
    printed = run([*mpirun(2, "--map-by", "socket"), PYTHON, *train])
    assert "XLA on" in printed and "XLA is off" not in printed
    assert printed.count("images/s") == printed.count("waiting for input") == 12
    own = {path: path.read_bytes() for path in model.iterdir() if path.is_file()}
    command = ["evaluate", "--run", model, "--data", there, "--split", "all", "--out", out]
    printed = run([*mpirun(2), PYTHON, "-m", "tfpipe", *command, "--by", "sex"])
    assert "The run lacks these classes of the data: Other." in printed
    assert own == {path: path.read_bytes() for path in model.iterdir() if path.is_file()}

    network = keras.saving.load_model(model / "model.keras")

    def scored(names):
        return network(
            np.stack([read_grey(images / name, 64) for name in names])[..., None]
        ).numpy()

    test = chexnet.load(here, "test", global_batch_size=1).columns["image/filename"]
    areas = reference.roc_auc_score(ours.loc[test, ["AP", "Male"]], scored(test), average=None)
    figures = json.loads((model / "metrics.json").read_text())["test"]
    assert figures["count"] == len(test)
    np.testing.assert_allclose(list(figures["auroc"].values()), areas, atol=1e-3)

    figures, scores = results(out)
    assert sorted(scores.index) == sorted(theirs.index) and list(scores) == ["AP", "Male"]
    np.testing.assert_allclose(scores, scored(scores.index), atol=1e-5)
    assert figures["auroc"]["AP"] > 0.85 and figures["patients"] == theirs["Patient ID"].nunique()
    held = chexnet.load(here, "val", global_batch_size=1).columns["image/filename"]
    page, truth = Page(out / "report.html"), theirs.loc[scores.index]
    for at, name in enumerate(scores):
        y, s = truth[name], scores[name]
        false, true, levels = reference.roc_curve(ours.loc[held, name], scored(held)[:, at])
        best = levels[1:][np.argmax((true - false).round(12)[1:])]
        cut = figures["threshold"][name]
        assert cut == pytest.approx(best, abs=1e-5)
        expected = {
            "auroc": reference.roc_auc_score(y, s),
            "average_precision": reference.average_precision_score(y, s),
            "sensitivity": reference.recall_score(y, s >= cut),
            "specificity": reference.recall_score(y, s >= cut, pos_label=0),
            "f1": reference.f1_score(y, s >= cut),
        }
        assert {k: figures[k][name] for k in expected} == pytest.approx(expected)
        low, high = figures["auroc_interval"][name]
        assert low < expected["auroc"] < high
        row = page.texts[page.texts.index(name) :]
        assert row[1:3] == [str(y.sum()), str((1 - y).sum())]
        assert row[3:5] == [f"{expected['auroc']:.4f}", f"{low:.3f} to {high:.3f}"]
        assert s[y == 0].idxmax() in page.texts and s[y == 1].idxmin() in page.texts
    women = truth["Sex"] == "F"
    area = reference.roc_auc_score(truth["AP"][women], scores["AP"][women])
    assert figures["by"]["sex"]["F"]["auroc"] == {"AP": pytest.approx(area), "Male": None}


@pytest.mark.thorough
@pytest.mark.parametrize("first_release", [False, True])
def test_another_set_leaves_the_runs_results(
    cli, phantoms, frame, trained, tmp_path, first_release
):
    out = shutil.copytree(
        ROOT / "tests/stored/v1/run" if first_release else trained, tmp_path / "r"
    )
    before = (out / "metrics.json").read_bytes()
    other = frame.assign(Mass=0).rename(columns={"Effusion": "pleural_effusion"})
    data = converted_from(other, phantoms[0], tmp_path / "other", 8 if first_release else 32)
    printed = cli("evaluate", "--run", out, "--data", data)
    assert "one label value only: Mass" in printed and "Effusion is pleural_effusion" in printed
    assert "holds a run" in cli("evaluate", "--run", out, "--data", data, "--out", out, status=2)
    assert (out / "metrics.json").read_bytes() == before
    (folder,) = out.glob("evaluations/other-test-*")
    figures = results(folder, "test")[0]
    first, second, mass = figures["auroc"].values()
    assert mass is None and figures["mean_auroc"] == pytest.approx((first + second) / 2)
    assert figures["threshold"]["Effusion"] > 0 and Image.open(folder / "roc-test.png").width > 500


def test_ignored_labels_and_other_names(phantoms, frame, trained, tmp_path, capsys):
    frame.iloc[::3, 1] = -1
    other = frame.rename(columns={"Mass": "Tumour", "Effusion": "Fluid"})
    data = converted_from(other, phantoms[0], tmp_path / "other", uncertain="ignore")
    chexnet.evaluate(trained, data, "all", out=tmp_path / "out", match="Mass=Tumour")
    figures, scores = results(tmp_path / "out")
    assert figures["unmatched"] == {"run": ["Effusion"], "data": ["Fluid"]}
    assert list(figures["auroc"]) == ["Cardiomegaly", "Mass"] and len(scores) == 120
    for name in figures["auroc"]:
        y = frame[name][frame[name] >= 0]
        assert figures["positives"][name] + figures["negatives"][name] == len(y)
        assert figures["auroc"][name] == pytest.approx(
            reference.roc_auc_score(y, scores[name][y.index])
        )
    nothing = converted_from(other[["Patient ID", "Fluid"]], phantoms[0], tmp_path / "nothing")
    with pytest.raises(UsageError, match="--match A=B"):
        chexnet.evaluate(trained, nothing)


@pytest.mark.thorough
def test_an_ensemble_and_a_paired_comparison(cli, phantoms, frame, converted, trained, tmp_path):
    data = converted_from(
        frame, phantoms[0], tmp_path / "data", classes="Mass,Pleural effusion=Effusion"
    )
    chexnet.train(data, second := tmp_path / "second", epochs=2, seed=1, **SMALL)
    twin = shutil.copytree(trained, tmp_path / "twin")
    command = ["evaluate", "--data", converted, "--split", "all", "--run", trained, second, twin]
    assert "need --out" in cli(*command, status=2)
    assert "was trained on some of these images" in cli(*command, "--out", tmp_path / "out")
    figures, scores = results(tmp_path / "out")
    paths = [phantoms[0] / name for name in scores.index]
    a, b = chexnet.predict(trained, paths)[:, 1:], chexnet.predict(second, paths)[:, ::-1]
    np.testing.assert_allclose(scores, (2 * a + b) / 3, atol=1e-5)
    assert list(scores) == ["Effusion", "Mass"] and figures["unmatched"]["run"] == ["Cardiomegaly"]

    truth, random, differences = frame.loc[scores.index], np.random.default_rng(9), []
    y, patients = truth["Mass"].to_numpy(), truth["Patient ID"].to_numpy()

    def difference(weights=None):
        areas = (reference.roc_auc_score(y, own[:, 1], sample_weight=weights) for own in (b, a))
        return np.subtract(*areas)

    for _ in range(500):
        differences.append(
            difference(np.bincount(random.integers(60, size=60), None, 60)[patients])
        )
    found = figures["comparison"][str(second)]["auroc"]["Mass"]
    assert found["difference"] == pytest.approx(difference(), abs=2e-3)
    expected = np.percentile(differences, [2.5, 97.5])
    np.testing.assert_allclose(found["interval"], expected, atol=0.15 * np.ptp(expected))
    same = {"difference": 0, "interval": [0, 0], "p": 1}
    assert figures["comparison"][str(twin)]["mean_auroc"] == same


def test_thresholds_belong_to_the_model_that_is_stored(converted, trained, tmp_path, capsys):
    out = shutil.copytree(trained, tmp_path / "run")
    stored = chexnet.evaluate(out, converted, "val", bootstrap=0)["threshold"]
    assert list(json.loads((out / "metrics.json").read_text())) == ["version", "test", "val"]
    chexnet.build_model(3, 32, "small", "none").save(out / "model.keras")
    assert not any(chexnet.evaluate(out, converted, "all")["threshold"].values())
    assert "Give --val-data" in capsys.readouterr().err
    anew = chexnet.evaluate(out, converted, "all", val_data=converted)["threshold"]
    assert all(anew.values()) and all(stored.values()) and anew != stored


@pytest.mark.filterwarnings("ignore:Glyph")
def test_users_text_stays_text(phantoms, frame, tmp_path):
    names = ["<script>alert(1)</script>", "_hidden $x^$ 肺炎", "=1+1 & " + "long " * 20 + "name"]
    images = shutil.copytree(phantoms[0], tmp_path / "images")
    for path in list(images.iterdir()):
        path.rename(images / f"<img src=x>{path.name}")
    frame = frame.set_axis(["Patient ID", *names], axis=1).rename(index="<img src=x>{}".format)
    data = converted_from(frame.assign(Site="</h2><iframe>"), images, tmp_path / "<b>")
    chexnet.train(data, tmp_path / "run", epochs=1, **SMALL)
    chexnet.evaluate(tmp_path / "run", data, "all", by="site", out=tmp_path / "out")
    page = Page(tmp_path / "out/report.html")
    assert not page.tags & {"script", "iframe", "link"} and set(names) <= set(page.texts)
    assert any(text.startswith("<img src=x>phantom") for text in page.texts)
    assert all(source.startswith("data:image/") for source in page.sources)
    drawn = " ".join(ElementTree.parse(page.picture(0)).getroot().itertext())
    assert names[0] in drawn and names[1] in drawn and "Sensitivity" in drawn
    assert Image.open(page.picture(-1)).size == (224, 224)
    assert list(results(tmp_path / "out")[1]) == [*names[:2], f"'{names[2]}"]


def test_a_few_patients_give_no_interval(phantoms, frame, trained, tmp_path, capsys):
    patient = frame["Patient ID"].rank(method="dense")
    frame = frame.assign(Cardiomegaly=patient <= 9, Effusion=patient <= 10, Mass=patient > 1)
    data = converted_from(
        frame.assign(Half=(patient % 2).map({0: "a", 1: "b"})), phantoms[0], tmp_path / "data"
    )
    twin = shutil.copytree(trained, tmp_path / "twin")
    figures = chexnet.evaluate([trained, twin], data, "all", out=tmp_path / "out", by="Half")
    assert [bool(ends) for ends in figures["auroc_interval"].values()] == [False, True, False]
    assert None not in figures["auroc"].values() and figures["mean_auroc_interval"] is None
    assert not any(figures["by"]["Half"]["a"]["auroc_interval"].values())
    compared = figures["comparison"][str(twin)]
    assert [test["p"] for test in compared["auroc"].values()] == [None, 1, None]
    assert compared["mean_auroc"] == {"difference": 0, "interval": None, "p": None}
    caution = "fewer than 10 patients are positive or negative: Cardiomegaly, Mass."
    assert caution in capsys.readouterr().err

    page = Page(tmp_path / "out/report.html")
    assert any("too few: Cardiomegaly, Mass." in text for text in page.texts)
    calibration = page.picture(page.descriptions.index("Calibration curves")).read().decode()
    assert "Effusion" in calibration and "Mass" not in calibration
    assert "Calibration curves" not in Page(trained / "report-test.html").descriptions


def test_averaging_over_flips(cli, phantoms, converted, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    own = {path: path.read_bytes() for path in out.iterdir() if path.is_file()}
    cli("evaluate", "--run", out, "--data", converted, "--flip")
    assert own == {path: path.read_bytes() for path in own}
    (folder,) = out.glob("evaluations/*-test-flip-*")
    figures, scores = results(folder, "test")
    model = keras.saving.load_model(out / "model.keras")

    def both_ways(images):
        return (model(images).numpy() + model(np.flip(images, 2)).numpy()) / 2

    paths = [phantoms[0] / name for name in scores.index]
    images = np.stack([read_grey(path, 32) for path in paths])[..., None]
    assert figures["flip"] and np.abs(both_ways(images) - model(images)).max() > 1e-3
    np.testing.assert_allclose(scores, both_ways(images), atol=1e-6)
    for cam in (None, tmp_path / "maps"):
        predicted = chexnet.predict(out, paths, cam=cam, flip=True)
        np.testing.assert_allclose(predicted, scores, atol=1e-6)
    maps, mirrored = (activation_maps(model, True)(x)[1] for x in (images, np.flip(images, 2)))
    np.testing.assert_allclose(maps, np.flip(mirrored, 2), atol=1e-6)

    held_out = list(chexnet.load(converted, "val", global_batch_size=16).batches())
    false, true, levels = reference.roc_curve(
        column(held_out, "label")[:, 0], both_ways(column(held_out, "image"))[:, 0]
    )
    best = levels[1:][np.argmax((true - false).round(12)[1:])]
    assert figures["threshold"]["Cardiomegaly"] == pytest.approx(best, abs=1e-6)
    (out / "validation.npz").unlink()
    anew = chexnet.evaluate(out, converted, flip=True)["threshold"]
    assert anew == pytest.approx(figures["threshold"], abs=1e-6)


def test_the_report_says_what_was_trained(cli, converted, tmp_path):
    train = ["train", "--data", converted, "--out", tmp_path, "--model", "small", "--seed", 7]
    cli(*train, "--ema", 0.5, "--epochs", 1)
    cli(*train, "--ema", 0.5, "--epochs", 3)
    about, page = run_folder.about(tmp_path), Page(tmp_path / "report-test.html")
    losses = [logs["val_loss"] for logs in run_folder.history(tmp_path)]
    command = " ".join(map(str, ["tfpipe", *train, "--ema 0.5 --epochs"]))
    expected = {
        "Model": "small",
        "First weights": "none",
        "Resolution": "64 px, from images of 32 px",
        "Seed": "7",
        "Epochs": "3 of 3",
        "Chosen epoch": f"{np.argmin(losses) + 1}, by its validation loss",
        "Command": f"{command} 3",
        "Earlier command": f"{command} 1",
    }
    shown = {
        name: page.texts[page.texts.index(name) + 1] for name in [*expected, "Options", "Versions"]
    }
    assert shown.items() >= expected.items()
    assert "optimizer adam" in shown["Options"] and "ema 0.5" in shown["Options"]
    assert f"tfpipe {tfpipe.__version__}" in shown["Versions"]
    assert about["versions"]["keras"] == keras.__version__ and about["command"] == f"{command} 3"
    assert {"Loss by epoch", "Mean AUROC by epoch", "Colour scale"} <= set(page.descriptions)

    first = page.descriptions.index("X-ray")
    name = next(text for text in page.texts if text.startswith("phantom_"))
    test = chexnet.load(converted, "test", global_batch_size=1, shuffle=False)
    stored = test.batch_at(list(test.columns["image/filename"]).index(name))["image"][0, ..., 0]
    plain = np.asarray(Image.fromarray(stored).resize((224, 224)), float)
    assert np.abs(np.asarray(Image.open(page.picture(first))) - plain).mean() < 2
    assert page.descriptions[first + 1] == "Heat map"


def test_without_a_threshold_nothing_is_false(converted, trained, tmp_path):
    out = shutil.copytree(trained, tmp_path / "run")
    (out / "validation.npz").unlink()
    chexnet.evaluate(out, converted, "all")
    text = " ".join(Page(out / "report-all.html").texts)
    assert "false" not in text.lower() and text.count("High for a negative") == 6
    assert "False" in " ".join(Page(trained / "report-test.html").texts)


def test_a_model_that_would_be_ignored_is_refused(phantoms, converted, trained):
    with pytest.raises(UsageError, match="model is small"):
        chexnet.evaluate(trained, converted, model="own.py:network")
    with pytest.raises(UsageError, match="model is small"):
        chexnet.predict(trained, phantoms[0], model="resnet18")
