"""Folder trees as downloads have them. Each image's grey level says which split it belongs to."""

import numpy as np
import pytest
from PIL import Image

from sgd_dynamics.experiments.config import DataConfig
from sgd_dynamics.experiments.data import load_data

LEVELS = {"cat": 1, "dog": 2}
TRAIN, TEST, UNUSED = 10, 20, 30


def write(root, folders):
    """`folders` maps a path to its split. A path with {} is made for each class."""
    for pattern, split in folders.items():
        for name, level in LEVELS.items():
            file = root / pattern.format(name) / f"{name}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), split + level).save(file)


def load(root, **options):
    return load_data(DataConfig(data=str(root), normalize="none", **options))


def assert_splits(data, has_test=True):
    assert data.classes == ["cat", "dog"]
    assert (data.test is not None) == has_test
    for split, (inputs, labels) in [(TRAIN, data.train), *[(TEST, data.test)] * has_test]:
        assert inputs[:, 0, 0, 0].tolist() == [split + 1, split + 2]
        assert labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("training_set/{}", "test_set/{}", None),
        ("training_set/training_set/{}", "test_set/test_set/{}", None),
        ("archive/dataset/train/{}", "archive/dataset/eval/{}", None),
        ("TRAIN/{}", "Testing/{}", "validation/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "seg_pred/seg_pred"),
        ("TrainData/{}", "ValData/{}", "samples"),
        ("trainset/{}", "dev/{}", "test/unknown"),
        ("train2017/{}/images", "val2017/{}/images", "test2017"),
        ("Training/{}", "Test/{}", "test-multiple_fruits"),
        ("train/{}", "test/{}", "train_extra/{}"),
        ("train/{}", "test/{}", "."),
        ("train/{}", None, "test"),
        ("train/{}", None, "extra/{}"),
        ("{}/train", "{}/test", "{}/val"),
        ("PetImages/{}", None, None),
        ("{}/images", None, None),
    ],
)
def test_the_splits_are_found_and_what_is_left_is_named(tmp_path, caplog, train, test, unused):
    write(tmp_path, {k: v for k, v in {train: TRAIN, test: TEST, unused: UNUSED}.items() if k})
    assert_splits(load(tmp_path), has_test=test is not None)
    assert ("Left out 2 images" in caplog.text) == (unused is not None)


@pytest.mark.parametrize(
    "folders",
    [
        ["apprentissage/{}", "essai/{}"],
        ["a/a/{}", "b/b/{}"],
        ["learn/{}", "test/{}"],
        ["{}", "test/{}"],
        ["train_a/{}", "train_b/{}", "test/{}"],
        ["train/{}", "car/sedan"],
        ["train", "test", "sample"],
    ],
)
def test_an_ambiguous_tree_is_refused_with_its_cures(tmp_path, folders):
    write(tmp_path, dict.fromkeys(folders, TRAIN))
    with pytest.raises(ValueError, match=r"Cannot tell .*--test-data.*--layout classes"):
        load(tmp_path)


@pytest.mark.parametrize("train", ["learn", "."])
def test_both_folders_can_be_named(tmp_path, train):
    write(tmp_path, {f"{train}/{{}}": TRAIN, "check/{}": TEST})
    assert_splits(load(tmp_path / train, test_data=str(tmp_path / "check")))


def test_the_top_folders_can_be_declared_classes(tmp_path):
    write(tmp_path, {"day/{}": TRAIN, "night/{}": TRAIN})
    assert load(tmp_path, layout="classes").classes == ["day", "night"]


def test_tiny_imagenet(tmp_path, caplog):
    write(tmp_path, {"train/{}/images": TRAIN, "val/images": TEST, "test/images": UNUSED})
    (tmp_path / "train/cat/cat_boxes.txt").touch()
    table = tmp_path / "val/val_annotations.txt"
    table.write_text("dog.png\tdog\t0\t32\t44\t62\r\ncat.png\tcat\t0\t0\t63\t63\r\n")
    assert_splits(load(tmp_path))
    assert f"{tmp_path / 'test'}." in caplog.text

    table.write_text("dog.png\tdog\nbird.png\tcat\n")
    with pytest.raises(ValueError, match=r"Line 2 of .*val_annotations"):
        load(tmp_path)


def test_a_link_to_a_folder_above_is_refused(tmp_path):
    write(tmp_path, {"{}": TRAIN})
    (tmp_path / "cat/again").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="again is a link"):
        load(tmp_path)


def test_further_frames_are_not_dropped_in_silence(tmp_path, caplog):
    write(tmp_path, {"{}": TRAIN})
    pages = [Image.new("L", (2, 2), level) for level in (1, 2)]
    pages[0].save(tmp_path / "cat/stack.tif", save_all=True, append_images=pages[1:])
    load(tmp_path)
    assert "first frame of 1 files" in caplog.text


X, X_TEST = (np.reshape([split + 1, split + 2], (2, 1, 1)) for split in (TRAIN, TEST))
Y = np.array(list(LEVELS))


@pytest.mark.parametrize("arrays", [(X, Y, X_TEST, Y), (X, X_TEST, Y, Y)])
def test_four_unnamed_arrays_keep_their_test_set(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", *arrays)
    assert_splits(load(tmp_path / "a.npz"))


@pytest.mark.parametrize(
    ("unnamed", "named", "message"),
    [
        ([X, Y, X_TEST], {}, "does not show which is which"),
        ([np.arange(2)] * 4, {}, "does not show which is which"),
        ([], {"x": X, "images": X, "y": Y}, "either x or images"),
        ([], {"x": X, "X": X, "y": Y}, "either x or X"),
        ([X, Y], {"y": Y}, "either"),
        ([], {}, "holds no NumPy arrays"),
    ],
)
def test_arrays_whose_roles_are_open_are_refused(tmp_path, unnamed, named, message):
    np.savez(tmp_path / "a.npz", *unnamed, **named)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "a.npz")


def test_arrays_that_are_not_used_are_named(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x=X, y=Y, x_eval=X_TEST, y_eval=Y, x_test=X, weights=[1, 2])
    assert_splits(load(tmp_path / "a.npz"))
    assert "x_test, weights." in caplog.text


def test_the_test_set_may_have_a_file_of_its_own(tmp_path):
    np.savez(tmp_path / "a.npz", X, Y)
    np.savez(tmp_path / "b.npz", X_TEST, Y)
    data = load(tmp_path / "a.npz", test_data=str(tmp_path / "b.npz"))
    assert_splits(data)
    assert data.describe().endswith("2 classes: cat, dog")
