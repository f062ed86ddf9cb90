import shutil

import tensorflow as tf
from PIL import Image

from tests.support import flip_byte, shared, write_records


def test_counts_features_and_a_contact_sheet(cli, converted, tmp_path):
    printed = cli("inspect", converted, "--out", tmp_path / "sheet.png")
    assert "120 records" in printed and "image/encoded" in printed and "1,024 bytes" in printed
    assert Image.open(tmp_path / "sheet.png").width > 800


def test_all_damage_is_listed(cli, converted, tmp_path):
    copy = shutil.copytree(converted, tmp_path / "copy")
    flip_byte(copy / "train-00001-of-00003", 500)
    (copy / "train-notes").write_text("not a shard")
    printed = cli("inspect", copy / "train-*", "--out", tmp_path / "sheet.png", status=1)
    assert "train-00001-of-00003, record 0 is damaged" in printed
    assert "train-notes is not a TFRecord" in printed


def test_records_that_are_no_examples(cli):
    assert "not tf.train.Example" in cli("inspect", shared("tfrecords/nucleus_not_example"))


def test_a_sequence_examples_feature_lists(cli, tmp_path):
    def record(steps):
        frames = {"feature": [{"float_list": {"value": [0.5] * 3}}] * steps}
        context = {"feature": {"speaker": {"int64_list": {"value": [1]}}}}
        lists = {"feature_list": {"frames": frames}}
        return tf.train.SequenceExample(context=context, feature_lists=lists).SerializeToString()

    printed = cli("inspect", write_records(tmp_path / "s", [record(2), record(9)]))
    rows = [[cell.strip() for cell in line.split("|")[1:5]] for line in printed.splitlines()]
    assert ["frames", "float", "2 to 9", "3"] in rows and ["speaker", "int64", "1", ""] in rows
