"""Which images a job reads, and their labels and sets."""

import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from s2fnet.data.datasets.labelled import find_labelled
from s2fnet.data.datasets.splits import EVALUATION, TRAINING, VALIDATION, asked_for
from tests.s2fnet.pictures import Recorder, touch, unreadable, write_archive


def tree(root, folders):
    """Each folder gets one image, named by its place in the text."""
    return touch(root, *(f"{folder}/{n}.png" for n, folder in enumerate(folders.split())))


def layout(root, wanted=EVALUATION, monitor=None, real=None):
    """By set, each image's name and then R or F."""
    images = find_labelled(root, wanted, monitor or Recorder(), real)
    return {
        name: " ".join(
            sorted(
                Path(images.paths[i]).stem + "RF"[images.labels[i]] for i in images.members(name)
            )
        )
        for name in images.sets
    }


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("0_REAL 1_Fake/deep cats/0_real", {"root": "0R 1F 2R"}),
        ("Real FAKE/sd FAKE/gan", {"root": "0R 1F 2F"}),
        ("gan/cat/0_real gan/dog/1_fake sd/fake", {"gan": "0R 1F", "sd": "2F"}),
        ("real gan/0_real gan/1_fake", {"real": "0R", "gan": "1R 2F"}),
        ("nature/1_fake sd/1_fake/nature", {"nature": "0F", "sd": "1F"}),
        ("nature/real nature/fake city/real", {"nature": "0R 1F", "city": "2R"}),
        ("real/nature real/ai_lab fake/nature", {"root": "0R 1R 2F"}),
        ("nature/0_real nature/1_fake ai/0_real ai/1_fake", {"nature": "0R 1F", "ai": "2R 3F"}),
        ("real/0_real real/1_fake real gan/1_fake", {"real": "0R 1F", "gan": "3F"}),
        ("real fake/real fake/anime", {"root": "0R 1F 2F"}),
        ("0_real/ai 1_fake/real", {"root": "0R 1F"}),
        ("gan/train/0_real gan/car/1_fake", {"gan": "0R 1F"}),
        ("test/gan/train/0_real test/gan/car/1_fake train/gan/1_fake", {"gan": "0R 1F"}),
        ("adm/x/train/ai adm/x/val/ai adm/x/val/nature", {"adm": "1F 2R"}),
        ("a/val/fake a/train/fake b/val/fake b/Test/fake", {"a": "0F", "b": "3F"}),
        ("train/fake val/fake test", {"root": "1F"}),
        ("0_real 1_fake test/0_real", {"root": "2R"}),
        ("train/real test_gan/real test_sd/fake", {"test_gan": "1R", "test_sd": "2F"}),
        ("training/real test/fake", {"root": "1F"}),
        ("gan/real test/real", {"gan": "0R", "test": "1R"}),
    ],
)
def test_eval_takes_the_reading_that_the_tree_supports(tmp_path, folders, expected):
    assert layout(tree(tmp_path / "root", folders)) == expected


@pytest.mark.parametrize(
    ("folders", "named"),
    [
        ("real/fake", "real/fake"),
        ("real real/fake fake", "real/fake"),
        ("0_real 0_real/1_fake 1_fake", "0_real/1_fake"),
        ("real/real real/fake fake/real fake/fake", "fake/real"),
        ("0_real 1_fake/real 1_fake/fake", "1_fake/real"),
        ("nature ai/real", "ai/real"),
    ],
)
def test_two_labels_without_support_are_refused(tmp_path, folders, named):
    with pytest.raises(ValueError, match=f"{named}: cannot tell"):
        layout(tree(tmp_path, folders))


@given(
    st.sets(st.sampled_from(["train", "val", "valid", "validation", "test"]), min_size=2),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["{split}/{label}", "{label}/{split}", "gan/{split}/cat/{label}"]),
    st.sampled_from([("0_real", "1_fake"), ("real", "fake"), ("nature", "ai")]),
    st.sampled_from(["data", "train", "test"]),
)
def test_each_job_reads_its_own_split_alone(splits, case, form, classes, name):
    held_out = splits - {"train", "test"}
    expected = {
        TRAINING: splits & {"train"},
        VALIDATION: held_out or {"test"},
        EVALUATION: splits & {"test"} or held_out,
        asked_for("Validation"): held_out,
    }
    with tempfile.TemporaryDirectory() as scratch:
        for split, label in itertools.product(splits, classes):
            folder = form.format(split=case(split), label=label)
            root = touch(Path(scratch, name), f"{folder}/{split}.png")
        for wanted, names in expected.items():
            if not names:
                with pytest.raises(ValueError, match="holds the split"):
                    layout(root, wanted)
                continue
            (found,) = layout(root, wanted).values()
            assert found.split() == sorted(split + label for split in names for label in "RF")


def test_training_never_reads_a_lone_held_out_folder(tmp_path):
    root = tree(tmp_path / "a", "0_real 1_fake test/0_real 1_fake/val")
    assert layout(root, TRAINING) == {"a": "0R 1F"}
    assert layout(tree(tmp_path / "c", "train/real holdout/fake"), TRAINING) == {"c": "0R"}
    assert layout(tree(tmp_path / "d", "training/real test/fake"), TRAINING) == {"training": "0R"}
    with pytest.raises(ValueError, match="holds the split test, and no train"):
        layout(tree(tmp_path / "b", "test/real test/fake"), TRAINING)
    with pytest.raises(ValueError, match="no split val lies below"):
        layout(tmp_path / "b/test", asked_for("val"))


def test_shared_real_images_count_with_every_set(tmp_path):
    root = tree(tmp_path / "in", "coco/nature gan/cat gan/nature sd sd/0_real")
    expected = {"gan": "0R 1F 2F", "sd": "0R 3F 4R"}
    (tmp_path / "link").symlink_to(root / "coco")
    assert layout(root, real=root / "coco") == layout(root, real=tmp_path / "link") == expected
    root = tree(tmp_path / "split", "test/real test/gan train/real train/gan")
    assert layout(root, real=root / "test/real") == {"gan": "0R 1F"}
    root = tree(tmp_path / "each", "real/test gan/test real/train gan/train")
    assert layout(root, real=root / "real") == {"gan": "0R 1F"}


@pytest.mark.parametrize("folders", ["coco/val2017 gan coco/train2017", "coco/val gan coco/train"])
def test_what_lies_beside_the_real_images_is_not_fake(tmp_path, folders):
    root, real = tree(tmp_path, folders), tmp_path / folders.split()[0]
    assert layout(root, monitor=(monitor := Recorder()), real=real) == {"gan": "0R 1F"}
    assert not monitor.skipped


@pytest.mark.parametrize("wrapper", ["", "all/"])
def test_the_real_images_may_lie_in_the_same_archive(tmp_path, wrapper):
    members = {f"{wrapper}{name}.png": b"" for name in ("coco/0", "gan/1", "sd/2")}
    root = write_archive(tmp_path / "all.zip", members)
    for top in (root, root / wrapper):
        assert layout(top, real=root / wrapper / "coco") == {"gan": "0R 1F", "sd": "0R 2F"}


@pytest.mark.parametrize(
    ("folders", "real", "message"),
    [
        ("photos/0_real photos/1_fake gan", "photos", "1_fake/1.png: cannot tell"),
        ("photos gan/nature", "photos", "gan/nature: cannot tell"),
        ("photos gan", ".", "another folder than the root"),
        ("photos gan", "..", "and not hold it"),
        ("photos", "photos", "no images"),
    ],
)
def test_a_doubtful_use_of_real_is_refused(tmp_path, folders, real, message):
    with pytest.raises(ValueError, match=message):
        layout(tree(tmp_path, folders), real=tmp_path / real)


def test_every_missing_set_is_named_and_the_rest_is_read(tmp_path, monkeypatch):
    root = tree(tmp_path, "a/real a/fake a/locked/fake b/train/real c/real")
    touch(root, "c.z01", "c.zip", "d/x.z01", "d/x.zip", "e.tar.gz.001", "docs/readme.md")
    (root / "f").symlink_to("unmounted")
    (root / "g/0_real").mkdir(parents=True)
    unreadable(monkeypatch, "locked")
    images = find_labelled(root, EVALUATION, monitor := Recorder())
    assert images.sets == ["a", "c"]
    assert dict(monitor.skipped) == images.missing
    causes = {"a/locked": "Permission", "b": "no test or val", "f": "dead link", "g": "no images"}
    causes |= dict.fromkeys(("d/x.z01", "d/x.zip", "e.tar.gz.001"), "split archive")
    assert images.missing.keys() == {str(root / name) for name in causes}
    assert all(cause in images.missing[str(root / name)] for name, cause in causes.items())


def test_a_fault_in_another_split_is_not_ours(tmp_path):
    (tree(tmp_path, "test/real test/fake") / "train").symlink_to("unmounted")
    assert not find_labelled(tmp_path, EVALUATION).missing


def test_linked_folders_are_followed_but_not_round_in_circles(tmp_path):
    tree(tmp_path, "store root/x/1_fake root/y/1_fake")
    (tmp_path / "store/up").symlink_to(tmp_path / "root")
    for name in "xy":
        (tmp_path / "root" / name / "0_real").symlink_to(tmp_path / "store")
    assert layout(tmp_path / "root") == {"x": "0R 1F", "y": "0R 2F"}


def test_images_without_a_class_or_a_split_are_pointed_out(tmp_path):
    layout(tree(tmp_path / "a", "real gan"), monitor=(monitor := Recorder()))
    layout(tree(tmp_path / "b", "train/real test/real extra/fake"), monitor=monitor)
    assert f"gan/1.png. If they are fake, use eval --real {tmp_path}/a/real" in monitor.warnings[0]
    assert monitor.warnings[1].endswith("extra, which is in no split")
    with pytest.raises(ValueError, match="gan: no images in folders named 0_real"):
        layout(tmp_path / "a/gan")


def test_an_archive_is_a_folder_and_shards_are_one(tmp_path):
    def labelled(real, fake):
        return {f"{real}.png": b"", f"{real}.cls": b"0", f"{fake}.cls": b"1", f"{fake}.png": b""}

    write_archive(tmp_path / "a/gan.zip", {"gan/0_real/0.png": b"", "gan/1_fake/1.png": b""})
    write_archive(tmp_path / "a/sd-14.tar", labelled(2, 3))
    for number in (0, 1):
        write_archive(tmp_path / f"a/flux-00{number}.tar", labelled(4 + number, 6 + number))
        write_archive(tmp_path / f"b/shard-{number + 1}.tar", labelled(number, 2 + number))
    write_archive(tmp_path / "c/train-000.tar", labelled(0, 1))
    write_archive(tmp_path / "c/test-000.tar", labelled(2, 3))
    assert layout(tmp_path / "a") == {"flux": "4R 5R 6F 7F", "gan": "0R 1F", "sd-14": "2R 3F"}
    assert layout(tmp_path / "b") == {"b": "0R 1R 2F 3F"}
    assert layout(tmp_path / "c") == {"c": "2R 3F"}


def test_an_archive_beside_its_contents_is_not_counted_twice(tmp_path):
    write_archive(tree(tmp_path, "gan/real") / "all.zip", {"gan/real/0.png": b""})
    assert layout(tmp_path) == {"gan": "0R"}


@pytest.mark.parametrize("text", ["1", "1\n", "\ufeff1\r\n", " 1 "])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_cls_member_as_people_save_it(tmp_path, text, encoding):
    members = {"x/a.v2.png": b"", "x/a.cls": text.encode(encoding)}
    assert layout(write_archive(tmp_path / "s.tar", members)) == {"x": "a.v2F"}


def test_a_cls_member_that_is_no_label_or_contradicts_its_folder(tmp_path):
    members = {"a.png": b"", "a.cls": b"1", "b.png": b"", "b.cls": b"7", "c.png": b""}
    monitor = Recorder()
    assert layout(write_archive(tmp_path / "s.tar", members), monitor=monitor) == {"s": "aF"}
    assert [(Path(path).name, "not '7'" in cause) for path, cause in monitor.skipped] == [
        ("b.png", True)
    ]
    assert "s.tar/c.png" in monitor.warnings[0]
    with pytest.raises(ValueError, match=r"real/a\.png: cannot tell"):
        layout(write_archive(tmp_path / "t.tar", {"real/a.png": b"", "real/a.cls": b"1"}))
