import gzip
import os
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ringtable.recipes.dataset import private_array
from ringtable.recipes.errors import InputError
from ringtable.recipes.reading import read
from ringtable.recipes.schema import ReadOptions

HEADER = ["user_id", "city", "age", "price", "click"]
CITIES = ["Köln", "New York", "東京", ""]
ROWS = [
    [str(2**64 - 1 - n % 7), CITIES[n % 4], str(18 + n % 11), f"{n * 37.25:.2f}" * (n != 5), str(n % 3 % 2)]
    for n in range(60)
]


def text(rows=ROWS, header=HEADER, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in ([header] if header else []) + rows)


def changed(column, change, only=None):
    at = HEADER.index(column)
    return [[*row[:at], change(row[at]), *row[at + 1 :]] if only in (None, n) else row for n, row in enumerate(ROWS)]


@pytest.fixture
def parse(tmp_path):
    def parse(content, schema=None, labelled=True, **options):
        path = tmp_path / "data"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(str(path), ReadOptions(**options), private_array, schema=schema, labelled=labelled)

    return parse


def assert_same(found, expected, labels=True):
    for name, array in vars(expected).items():
        if labels or name != "labels":
            np.testing.assert_array_equal(getattr(found, name), array, err_msg=name)


def parquet(columns):
    file = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), file, row_group_size=25)
    return file.getvalue().to_pybytes()


def typed_columns():
    user, city, age, price, click = zip(*ROWS, strict=True)
    return {
        "user_id": pa.array(map(int, user), pa.uint64()),
        "city": pa.array([name or None for name in city]).dictionary_encode(),
        "age": [float(years) for years in age],
        "price": [float(amount) if amount else None for amount in price],
        "click": [flag == "1" for flag in click],
    }


SAME = {
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "space after separator": text(separator=", "),
    "byte-order mark": "\ufeff" + text(),
    "crlf": text(end="\r\n"),
    "cr": text(end="\r"),
    "no last line end": text().rstrip(),
    "blank lines": "\n\n" + text(end="\n\n").replace("\n\n", "\n  \n", 3) + ",,,,\n,,\n",
    "quoted": '"' + text(separator='","', end='"\n"')[:-1],
    "header in other case": text(header=[" User ID", "CITY ", "Age", "Price", "Click"]),
    "title": "Clicks\nExported 1 May, by the shop\n\n" + text(),
    "title with crlf": "Clicks\r\n\r\n" + text(end="\r\n"),
    "padded title": "Report,,,,\nRows,60,,,\n,,,,\n" + text(),
    "group names above": "who,where,who,what,outcome\n" + text(),
    "excel separator line": "sep=;\n" + text(separator=";"),
    "separator ends each line": text(end=",\n"),
    "separator ends each row": text([[*row, ""] for row in ROWS]),
    "index column": text([[str(n), *row] for n, row in enumerate(ROWS)], ["", *HEADER]),
    "reversed columns": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "labels -1 and 1": text(changed("click", {"0": "-1", "1": "+1"}.get)),
    "labels true and false": text(changed("click", {"0": "False", "1": "TRUE"}.get)),
    "whole numbers with a point": text(changed("age", "{}.0".format)),
    "decimal comma": text(changed("price", lambda price: price.replace(".", ",")), separator=";"),
    "missing number spelled out": text(changed("price", lambda price: price or "N/A")),
    "separate accents": unicodedata.normalize("NFD", text()),
    "gzip": gzip.compress(text().encode()),
    "parquet": parquet(typed_columns()),
    "gzipped parquet": gzip.compress(parquet(typed_columns())),
}


@pytest.mark.parametrize("variant", SAME)
def test_a_table_reads_the_same_however_it_was_saved(parse, variant):
    clean, schema = parse(text())
    assert_same(parse(SAME[variant])[0], clean)
    assert_same(parse(SAME[variant], schema=schema)[0], clean)


def test_cells_become_labels_keys_and_ranks(parse):
    data, schema = parse(text())

    assert schema.describe() == {
        "label": "click, as clicks (1 against 0)",
        "categories": "user_id, city",
        "whole numbers": "age",
        "numbers": "price",
    }
    assert data.labels.tolist() == [int(row[4]) for row in ROWS]
    keys = dict(zip((column.name for column in schema.columns), data.keys.T, strict=True))
    for at, name in enumerate(HEADER[:3]):  # one key per value, even for ids that a float cannot tell apart
        cells = [row[at] for row in ROWS]
        assert len(set(zip(cells, keys[name], strict=True))) == len(set(cells)) == len(set(keys[name]))
    prices = data.magnitudes[:, 1]
    assert prices[5] == 0
    assert (np.diff(np.delete(prices, 5)) > 0).all()
    assert np.abs(prices).max() <= 1


def test_a_parquet_list_is_one_category(parse):
    data, schema = parse(parquet({"tags": [[1, 2], [1], [1, 2], None], "click": [0, 1, 0, 1]}))
    assert schema.describe()["categories"] == "tags"
    assert data.keys[0] == data.keys[2]
    assert len(np.unique(data.keys)) == 3


def test_a_flag_is_the_same_feature_whichever_program_wrote_it(parse):
    data, schema = parse(parquet({"member": [True, False, None], "click": [0, 1, 0]}))
    assert_same(parse("member,click\nTrue,0\nFALSE,1\n,0\n", schema)[0], data)


def test_times_of_day_below_a_header_are_not_libfm(parse):
    assert parse("click\ttime\n0\t12:30\n1\t12:45\n0\t13:00\n")[1].format == "csv"


def test_equal_text_in_two_columns_is_two_features(parse):
    data, _ = parse("user,item,rating\n1,1,3\na,a,4\n007,7,5\n7,007,1\n")
    assert len(np.unique(data.keys)) == 8


def test_the_user_can_say_what_each_column_is(parse):
    _, schema = parse(text(), label="AGE", categories=["price"], numbers=["5"], ignore=["City"])
    assert schema.describe() == {
        "label": "age, as ratings",
        "categories": "user_id, price",
        "numbers": "click",
        "ignored": "city",
    }


@pytest.mark.parametrize("encoding", ["utf-16", "gb18030"])
def test_another_encoding_is_named_and_then_read(parse, encoding):
    with pytest.raises(InputError, match=r"line [12]: this is not utf-8 text.*--encoding"):
        parse(text().encode(encoding))
    assert_same(parse(text().encode(encoding), encoding=encoding)[0], parse(text())[0])


def test_quoted_cells_may_hold_separators_and_line_breaks(parse):
    data, _ = parse(text(changed("city", lambda _: '"a, b,\n""c"", d"', only=3)))
    assert len(data.labels) == len(ROWS)


def test_rows_to_score_need_neither_labels_nor_header(parse):
    clean, schema = parse(text())
    unlabelled = [row[:4] for row in ROWS]
    for content in text(unlabelled, HEADER[:4]), text(unlabelled, None), text(changed("click", lambda _: "?")):
        assert_same(parse(content, schema=schema, labelled=False)[0], clean, labels=False)


def test_errors_past_the_first_block_name_their_line(parse):
    rows = ROWS * 600
    for bad, cause in (["1", "x"], "expected 5 columns"), ([*ROWS[0][:4], "maybe"], "'maybe' is not a label"):
        with pytest.raises(InputError, match=f"line {len(rows) + 3}: {cause}"):
            parse("\n" + text([*rows, bad, *ROWS]))


REFUSED = {
    "is empty": "\n",
    "line 1: there are no rows below the header": text([]),
    "line 12: expected 5 columns like the header (line 1), but found 6": text(changed("city", "{},x".format, 10)),
    "line 2: expected 4 columns like the header (line 1), but found 5": text(header=HEADER[1:]),
    "line 12: a quote is not closed": text(changed("city", '"{}'.format, 10)),
    "line 13: a quote is not closed": text(changed("click", '"{}'.format, 11)),
    "line 9: an empty cell is not a label": text(changed("click", lambda _: "", 7)),
    "line 9: 'inf' is not a label": text(changed("click", lambda _: "inf", 7)),
    "line 9: the label is 11, but all others are 0 or 1": text(changed("click", lambda _: "11", 7)),
    "line 62: the label 20 is the total": text([*ROWS, ["Total", "", "", "", "20"]]),
    "line 62: 'click' is not a label": text() + text(),
    "every label is 1": text(changed("click", lambda _: "1")),
    "line 9: 'about 3' in column 'price' is not a plain number": text(changed("price", lambda _: "about 3", 7)),
    "line 29: '1,005.75' in column 'price'": text(changed("price", lambda p: p and f'"{float(p):,.2f}"')),
    "line 1: no column is named like a label": text(header=[*HEADER[:4], "sold"]),
    "line 1: the label could be any of 'rating', 'click'": text(header=["a", "b", "rating", "c", "click"]),
    "line 1: columns 2 and 3 are both named": text(header=["a", "b", "B", "c", "click"]),
    "line 1: there is no header, so the label's column is unknown": text(header=None),
    "there is no header": "1,5,7\n0,6,8\n1,7,9\n",
    "line 2: expected 2 columns like the first row (line 1)": "ann\t3\n" + "ann\tfilm\t4\nbo\tfilm\t2\n" * 9,
    "line 1: there is no column to learn from": "click\n1\n0\n",
    "cannot be read": gzip.compress(text().encode())[:-40],
    "data cannot be read": parquet(typed_columns())[:-40],
    "line 3: '7' is not index:value": "1 1:1\n0 2:1\n1 3:1 7\n0 2:1\n",
    "line 4: '2:x' does not end in a finite number": "1 1:1\n\n0 2:1\n1 2:x\n",
    "line 3: '1:1' is not a label": "1 1:1\n0 2:1\n1:1 2:1\n",
    "line 3: '70000:1:1' does not start with a field": "1 0:1:1\n0 1:2:1\n1 70000:1:1\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_in_doubt_is_refused_with_its_line_and_cause(parse, tmp_path, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        parse(REFUSED[message])
    assert str(tmp_path / "data") in str(caught.value)


def test_a_test_file_must_fit_the_training_file(parse):
    _, schema = parse(text())
    for content, message in [
        (text([row[1:] for row in ROWS], HEADER[1:]), "no column 'user_id', which the training file has"),
        (text(changed("click", lambda _: "2", 0)), "line 2: the label is 2, but the training file has only 0 and 1"),
        ("1 1:1\n0 2:1\n", "is libfm, but the training file was csv"),
    ]:
        with pytest.raises(InputError, match=message):
            parse(content, schema=schema)


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe"):
        read(str(tmp_path / "pipe"), ReadOptions(), private_array)


RATINGS = [[str(n % 5), f"film{n % 7}", str(1 + n % 9 / 2), str(880000000 + n)] for n in range(40)]


@pytest.mark.parametrize(
    "content",
    [
        text(RATINGS, None, "::"),
        text(RATINGS, None, " ", " \r\n"),
        text([row[:3] for row in RATINGS], None, " "),
        text(RATINGS, ["User", "Item", "Rating", "Timestamp"]),
        "Film ratings\n\n" + text(RATINGS, None, "\t"),
    ],
)
def test_every_movielens_layout_reads_the_same(parse, content):
    expected, schema = parse(text(RATINGS, None, "\t"))
    assert (schema.format, expected.labels.tolist()) == ("movielens", [float(row[2]) for row in RATINGS])
    assert_same(parse(content)[0], expected)
    assert_same(parse(content, label="rating")[0], expected)
    assert_same(parse(content, schema=schema)[0], expected)


def test_criteo_is_known_by_its_shape(parse):
    rows = [[str(n % 2), *[str(n - 1) * (n % 3 > 0)] * 13, *[f"{n % 4}e{n % 5:06}"] * 25, ""] for n in range(40)]
    data, schema = parse(text(rows, None, "\t"))

    assert (schema.format, len(schema.columns), len(schema.numeric)) == ("criteo", 39, 13)
    assert_same(parse(text([row[1:] for row in rows], None, "\t"), schema, labelled=False)[0], data, labels=False)
    assert_same(parse(text(rows, [name.lower() for name in schema.header]))[0], data)


def test_libfm_rows_may_have_any_length(parse):
    data, schema = parse("\ufeff# a comment\r\n+1 3:0.5  18446744073709551615:1 # more\r\n\r\n-1\r\n-1\t3:-1e2\r\n")
    keys, values, _ = data.batch(np.arange(3))

    assert (schema.format, schema.fields, data.labels.tolist()) == ("libfm", 1, [1, 0, 0])
    np.testing.assert_allclose(values, [[0.5, 1], [0, 0], [-1 - np.log(100), 0]], rtol=1e-6)
    assert keys[0, 0] == keys[2, 0] != keys[0, 1]
    assert_same(parse("3:0.5 18446744073709551615:1\n1\n3:-100", schema, labelled=False)[0], data, labels=False)


def test_libffm_fields_may_repeat_and_skip(parse):
    data, schema = parse("1 0:1:1 9:1:0.5 9:2:0.5\n0 4:1:1 0:1:1\n")

    assert (schema.format, schema.fields, data.fields.tolist()) == ("libffm", 3, [0, 2, 2, 1, 0])
    assert len(set(data.keys)) == 4
