import csv
import gzip

import pytest

from tfpipe import DataError, tables


def cells(path, **options):
    return [row.cells for row in tables.rows(path, **options)]


@pytest.mark.parametrize("separator", ",;\t")
def test_separators_quotes_and_line_numbers(tmp_path, separator):
    rows = [["text", "n"], ['a, "b"; c\nd', "1"], [], ["", ""], ["中文", "NA"]]
    with gzip.open(tmp_path / "t.csv.gz", "wt", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    assert list(tables.rows(tmp_path / "t.csv.gz")) == [(1, rows[0]), (2, rows[1]), (6, rows[4])]


def test_a_tsv_that_does_not_quote(tmp_path):
    (tmp_path / "t.tsv").write_text('"Hi" he said\t1\n"open\t0\nlast\t1\n')
    assert cells(tmp_path / "t.tsv") == [['"Hi" he said', "1"], ['"open', "0"], ["last", "1"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\né,3\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("a,b\n".encode("utf-16"), "line 1 is not UTF-8"),
        (b'a,b\n1,"2\n3,4\n', "line 2: a quotation mark"),
        (b"a,b\n1,2\n1,2,3\n", "line 3 has 3 cells"),
        (b"\n,,\n", "is empty"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(tables.read(tmp_path / "t.csv", lambda rows: 0).rows)


def test_written_text_is_no_formula(tmp_path):
    tables.write(tmp_path / "t.csv", [["=1+1", "@a", "-b", "c-d", -1.5]])
    assert cells(tmp_path / "t.csv") == [["'=1+1", "'@a", "'-b", "c-d", "-1.5"]]


@pytest.mark.parametrize("separator", ",;\t ")
def test_stray_quotation_marks_join_no_rows(tmp_path, separator):
    content = 'image,note\na.png,"big\nb.png,none\nc.png,5"\nd.png,none\n'
    (tmp_path / "t.csv").write_text(content.replace(",", separator))
    with pytest.raises(
        DataError, match=r"line 2 opens .* line 4 closes.*all cells quoted"
    ) as error:
        cells(tmp_path / "t.csv", spaces=True)
    assert "quoted=" not in str(error.value)


def test_the_remedy_of_quoting_all_cells_works(tmp_path):
    rows = [["image", "note"], ["a.png", "big\nb.png,none\nc.png,5"], ["d.png", "none"]]
    with open(tmp_path / "t.csv", "w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
    assert cells(tmp_path / "t.csv") == rows


@pytest.mark.parametrize("ends", ["\r\r\r", ["\r\r\n"] * 3, ["\r\n", "\r", "\n"], "\r\r\n"])
def test_line_ends_between_whole_rows(tmp_path, ends):
    lines = map("".join, zip(["a,b", '"1\n2",3', "4,5"], ends, strict=True))
    (tmp_path / "t.csv").write_bytes("".join(lines).encode())
    assert cells(tmp_path / "t.csv") == [["a", "b"], ["1\n2", "3"], ["4", "5"]]
