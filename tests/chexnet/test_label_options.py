import functools
import re
import zipfile

import numpy as np
import pytest

from tests.chexnet.drawn import draw, stored
from tfpipe import DataError, Error, UsageError, chexnet
from tfpipe.chexnet.image_names import locate

VIEWS = [f"valid/patient{p}/study{s}/view1_frontal.jpg" for p in range(10) for s in (1, 2, 3)]
IMAGES = "image,study_id,View,Age\na,1,PA,30\nb,1,LL,30\nc,2,AP,\nd,3,ap,71\n"
STUDIES = "Study ID,Mass,Edema\n03,0,0\n1.0,1,0\n2,0,1\n9,1,1\n"
read_labels = functools.partial(chexnet.read_labels, no_patients=True)


@pytest.fixture
def write(tmp_path):
    def call(text, name="labels.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return call


def flags(labels):
    return {example.image: example.label for example in labels.examples}


def listed(names):
    return "Path,Mass\n" + "".join(f"{name},{at % 2}\n" for at, name in enumerate(names))


@pytest.mark.parametrize(
    ("names", "pattern"),
    [(VIEWS, None), ([name.replace("patient", "case") for name in VIEWS], r"case(\d+)")],
)
def test_patients_in_paths_stay_in_one_split(write, tmp_path, names, pattern):
    images, out = draw(tmp_path / "images", names), tmp_path / "data"
    about = chexnet.convert(images, write(listed(names)), out, size=8, patient_pattern=pattern)
    folders = [{name.split("/")[1] for name in stored(out, split)} for split in about["splits"]]
    assert list(map(len, folders)) == [7, 1, 2] and len(set().union(*folders)) == 10


@pytest.mark.parametrize("form", ["{}", "./{}", "/mnt/CheXpert/{}", "{:.31}"])
def test_a_test_list_of_paths(write, tmp_path, form):
    test = [form.format(name) if form != "{:.31}" else name[:-4] for name in VIEWS[6:12]]
    images, out = draw(tmp_path / "images", VIEWS), tmp_path / "data"
    given = write("\n".join(test), "test.txt")
    chexnet.convert(images, write(listed(VIEWS)), out, size=8, test_list=given)
    assert {k: v[0] for k, v in stored(out, "test").items()} == {VIEWS[n]: n for n in range(6, 12)}
    with pytest.raises(DataError, match="with their folders"):
        given = write("view1_frontal.jpg", "test.txt")
        chexnet.convert(images, write(listed(VIEWS)), out, test_list=given)


@pytest.mark.parametrize(("root", "prefix"), [("", ""), ("valid", ""), ("", "CheXpert-v1.0/")])
def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path, root, prefix):
    draw(tmp_path, [*VIEWS[:3], "valid/patient7/study9/view2.jpg"])
    names = [prefix + name for name in (*VIEWS[:3], "valid/patient5/study9/view2.jpg")]
    paths, problems = locate(names, tmp_path / root)
    assert paths == {prefix + name: str(tmp_path / name) for name in VIEWS[:3]}
    assert problems == [f"{names[3]} is missing"]


def test_names_find_their_files(tmp_path):
    draw(tmp_path, ["x/1.2.840.7", "x/1.2.840.8.dcm", "y/A.png", "y/b.png", "z/b.jpg"])
    (tmp_path / "x/A.json").touch()
    paths, problems = locate(["1.2.840.7", "1.2.840.8", "old/place/a", "b"], tmp_path)
    assert [path[len(str(tmp_path)) :] for path in paths.values()] == [
        *("/x/1.2.840.7", "/x/1.2.840.8.dcm", "/y/A.png")
    ]
    assert len(problems) == 1 and problems[0].startswith("b could be")
    assert not locate(["a", "A.png"], tmp_path)[0]


def test_joins_and_conditions(write):
    paths = write(IMAGES), write(STUDIES, "studies.csv")
    labels = read_labels(paths[0], join=paths[1], classes=["Edema", "Tumour=mass"])
    assert labels.classes == ("Edema", "Tumour") and "1 rows of" in str(labels)
    assert flags(labels) == {"a": (0, 1), "b": (0, 1), "c": (1, 0), "d": (0, 0)}
    np.testing.assert_array_equal(labels.columns["age"], [30, 30, np.nan, 71])
    for where, kept in {
        "view=AP,pa": "acd",
        "View != AP": "ab",
        "Age>30": "d",
        "Age=": "c",
    }.items():
        assert "".join(flags(read_labels(paths[1], join=paths[0], where=where))) == kept
    renamed = write(STUDIES.replace("Study ID", "exam"), "exams.csv")
    with pytest.raises(UsageError, match="--join-on"):
        read_labels(paths[0], join=renamed)
    again = read_labels(paths[0], join=renamed, join_on="study_id=exam", classes="Edema")
    assert flags(again) == {"a": (0,), "b": (0,), "c": (1,), "d": (0,)}
    assert again.columns["mass"].tolist() == [1, 1, 0, 0]


def test_a_table_of_findings_alone(write):
    found = write('file,finding\na.png,"Mass, left"\na.png,COVID+\nd.png,COVID-\n', "found.csv")
    options = {"findings_column": "finding", "merge_rows": True, "unlabelled": "zeros"}
    labels = read_labels(write(IMAGES), join=found, **options)
    assert labels.classes == ("COVID+", "COVID-", "Mass, left")
    assert flags(labels) == {"a": (1, 0, 1), "b": (0, 0, 0), "c": (0, 0, 0), "d": (0, 1, 0)}


def test_a_word_is_one_in_all_its_spellings(write):
    words = ["Œdème", "Œdème", "œde\u0300me", "Œdème.", " Œｄèｍｅ"]
    rows = (f"{at}.png,{word},{word},\"['a',\xa0'{word}']\"" for at, word in enumerate(words))
    path = write("\n".join(["image,view,finding,list", *rows]))
    for column, classes in {"finding": ("Œdème",), "list": ("a", "Œdème")}.items():
        labels = read_labels(path, findings_column=column, where="view=œdème")
        assert labels.classes == classes
        assert [*flags(labels).values()] == [(1,) * len(classes)] * len(words)
    with pytest.raises(DataError, match="is not a list"):
        read_labels(write("image,list\na.png,**['a']**"), findings_column="list")


def test_flags_in_any_notation(write):
    cells = {"0E-01": 0, "1.00E+00": 1, "-1e0": -1, "+1": 1, "\uff11": 1, "Yes.": 1}
    path = write("\n".join(["image;Mass", *(f"{n}.png;{cell}" for n, cell in enumerate(cells))]))
    found = flags(read_labels(path, uncertain="ignore"))
    assert [label for (label,) in found.values()] == [*cells.values()]
    for cell in ("1e-1", "1e1", ".", "1e999"):
        with pytest.raises(DataError, match="must be 0 or 1"):
            read_labels(write(f"image,Mass\na.png,{cell}"), blank="zeros")


def test_readers_vote_with_flags(write):
    rows = [
        "a,R1,1",
        "a,r1,1",
        "a,R2,0",
        "b,R1,1",
        "b,R2,-1",
        "c,R1,1",
        "c,R2,1",
        "d,1,0",
        "d,2,-1",
    ]
    path = write("\n".join(["image,who,Mass", *rows]))
    labels = read_labels(path, reader_column="who", min_readers=2, uncertain="ignore")
    assert flags(labels) == {"a": (0,), "b": (-1,), "c": (1,), "d": (0,)}


def test_a_table_of_test_images_alone(write, tmp_path):
    path = write("image,patient,set,Mass\na,1,Test,0\nb,2,test,1\n")
    images = draw(tmp_path / "images", ["a.png", "b.png"])
    about = chexnet.convert(images, path, tmp_path / "data", size=8, split_column="set")
    assert list(about["splits"]) == ["test"] and len(stored(tmp_path / "data")) == 2


def test_names_and_birth_dates_are_not_stored(write, tmp_path):
    people = ["Ada Quill", "Bo Quill", "Cy Quill"]
    rows = [f"{n},{who},{who},1947-09-2{n},1947,{who * 20},F,1\n" for n, who in enumerate(people)]
    path = write("image,Patient's Name,Surname,DOB,PatientBirth,Report,Sex,Mass\n" + "".join(rows))
    images, out = draw(tmp_path / "images", ["0.png", "1.png", "2.png"]), tmp_path / "data"
    chexnet.convert(images, path, out, size=8, patient_column="Patient's Name")
    written = b"".join(p.read_bytes() for p in out.rglob("*") if p.is_file()).lower()
    assert b"quill" not in written and b"1947-" not in written
    columns = chexnet.load(out, "all", global_batch_size=1).columns
    assert list(columns) == ["patient", "label", "image/filename", "sex"]
    assert len(set(columns["patient"])) == 3


def test_changed_columns_are_noticed(write, tmp_path):
    text = "image,patient,Sex,Mass\n" + "".join(f"{n},{n},F,1\n" for n in range(3))
    given = draw(tmp_path / "images", ["0.png", "1.png", "2.png"]), write(text), tmp_path / "data"
    chexnet.convert(*given, size=8)
    (given[2] / "columns-train.json").unlink()
    with pytest.raises(DataError, match=r"columns-train\.json is missing"):
        stored(given[2])
    chexnet.convert(*given, size=8)
    assert len(stored(given[2])) == 3
    write(text.replace("F", "M"))
    with pytest.raises(UsageError, match="--overwrite"):
        chexnet.convert(*given, size=8)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (STUDIES, {}, "no column of image names"),
        (IMAGES, {"classes": "Mass"}, "has no column 'Mass'"),
        (IMAGES, {"classes": "Age,age"}, "names a class twice"),
        (IMAGES, {"classes": "Age"}, "line 2: Age is '30', and must be 0 or 1"),
        (listed("ab"), {"join_on": "Path"}, "--join-on needs the tables"),
        (listed("ab"), {"where": "Mass"}, "--where takes"),
        (listed("ab"), {"where": "Mass=7"}, "No row"),
        (listed("ab"), {"where": "Path>1"}, "a column of numbers"),
        (listed("ab"), {"min_readers": 2}, "--reader-column"),
        (listed("ab"), {"patient_pattern": "("}, "no regular expression"),
        (listed("ab"), {"patient_pattern": "a"}, "line 3: --patient-pattern finds nothing in b"),
        (listed("ab"), {"split_column": "Path"}, "the split is 'a'"),
        ("image,patient,Mass\na,5.90306E+35,1", {}, "a spreadsheet has rounded"),
        ("image,patient,Mass\na,1,1\na,2,1", {"merge_rows": True}, "another patient on line 2"),
        ("image,f\na,['x' 'y']\nb,x", {"findings_column": "f"}, "is not a list"),
        ("image,f\na,[open('x')]\nb,x", {"findings_column": "f"}, "is not a list"),
    ],
)
def test_mistakes_are_named(write, text, options, message):
    with pytest.raises(Error, match=re.escape(message)):
        read_labels(write(text), **options)


def test_joined_tables_must_agree(write):
    other = write("image,Age,Mass\na,30.0,1\nb,31,1\n", "other.csv")
    with pytest.raises(DataError, match=r"Age is '30' in .*line 3, but '31' in .*other"):
        read_labels(write(IMAGES), join=other)


def test_an_archive_of_two_tables_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        archive.writestr("a.csv", IMAGES)
        archive.writestr("b.csv", IMAGES)
    with pytest.raises(DataError, match="holds 2 files"):
        read_labels(tmp_path / "two.zip")


READ_AGAIN = """\
Image Index,Finding Labels,Pneumothorax
a.png,Pneumothorax,NO
b.png,No Finding,YES
c.png,Mass|Pneumothorax,YES
"""


def test_a_column_that_is_named_is_the_label(write):
    path = write(READ_AGAIN)
    assert flags(read_labels(path, classes="pneumothorax,Mass")) == {
        "a.png": (0, 0),
        "b.png": (1, 0),
        "c.png": (1, 1),
    }
    mined = read_labels(path, classes="Pneumothorax", findings_column="Finding Labels")
    assert [*flags(mined).values()] == [(1,), (0,), (1,)]
    with pytest.raises(DataError, match=r"contradicts .* --classes Pneumothorax"):
        read_labels(path)
    boxes = write("image_id,class_name,x_min,Mass\na,Mass,3,0\nb,No finding,,1\n")
    assert flags(read_labels(boxes, classes="Mass")) == {"a": (0,), "b": (1,)}


@pytest.mark.parametrize("options", [{"classes": "grade"}, {}])
def test_grades_get_one_short_error(write, options):
    rows = "".join(f"{n}.png,{[0, 0, 1, 1, 2, 0, 3, 4][n % 8]}\n" for n in range(400))
    path = write("image,grade\n" + rows)
    with pytest.raises(DataError, match=r"line 6: grade is '2'.*--classes.*139 more") as error:
        read_labels(path, **options)
    assert str(error.value).count("\n") == 1
    assert read_labels(path, findings_column="grade").classes == tuple("01234")


LONG = "a long report " * 3000


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("image,Mass", "{n}.png,{long}{n}", {"classes": "Mass"}),
        ("image,Mass", '{n}.png,"one\ntwo {n}"', {"classes": "Mass"}),
        ("image,Finding Labels", "{n}.png,{long}{n}", {}),
        ("image,Finding Labels", "{n}.png,No Finding|{long}", {}),
        ("image,Finding Labels,Mass", "{n}.png,Mass|{many},0", {}),
        ("image,f", "{n}.png,[{long}{n}", {"findings_column": "f"}),
        ("image,f", "{n}.png,{long}{n}", {"findings_column": "f", "classes": "Mass"}),
        ("image,Mass,set", "{n}.png,1,{long}{n}", {"split_column": "set"}),
        ("image,Mass", "{long}.png,{odd}", {}),
        ("image,Mass", "{long}{n}.png,1", {"patient_pattern": "x"}),
        ("image,Mass", "{long}{n}.png,1", {"no_patients": False}),
        (f"image,Mass,{LONG}", "{n}.png,1,x", {"classes": "Edema"}),
        ("image," + ",".join(f"t{n}" for n in range(999)), "{n}.png" + ",x" * 999, {}),
    ],
    ids=range(13),
)
def test_an_error_stays_short_whatever_the_cells_hold(write, header, row, options):
    words = {"long": LONG, "many": "Edema|" * 3000}
    rows = (row.format(n=n, odd=n % 2, **words) for n in range(60))
    with pytest.raises(Error) as error:
        read_labels(write("\n".join([header, *rows])), **options)
    assert len(str(error.value)) < 2500 and str(error.value).count("\n") <= 6
