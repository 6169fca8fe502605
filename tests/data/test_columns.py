import numpy as np
import pandas as pd
import pytest

from pyrometer.data.columns import as_dates, as_ids, as_numbers, as_yes_no, find_column, kind_of, names, number_columns
from pyrometer.data.splits import split_at_random, split_by_time, split_by_unit
from pyrometer.errors import InputError


def cells(*values):
    return pd.Series(values, name="x")


def test_names_are_loose_unless_that_is_ambiguous():
    table = pd.DataFrame(columns=["Sale Price", "a_b", "A B", 3])
    assert [find_column(table, name) for name in ("sale_price", "a_b", "3")] == ["Sale Price", "a_b", 3]
    with pytest.raises(InputError, match="could mean"):
        find_column(table, "ab")
    with pytest.raises(InputError, match="Did you mean 'Sale Price'"):
        find_column(table, "Sale Prize")
    with pytest.raises(InputError, match="one column's name"):
        find_column(table, ["a_b"])
    assert [names(option) for option in (None, "a", 3, ["a", 3])] == [(), ("a",), (3,), ("a", 3)]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$1,200", 1200),
        ("1.234,5 €", 1234.5),
        ("−3", -3),
        ("(4.5)", -4.5),
        ("45%", 0.45),
        ("1 234", 1234),
        ("１２", 12),
    ],
)
def test_numbers(text, value):
    assert as_numbers(cells(text))[0] == value


@pytest.mark.parametrize(
    "text",
    [
        "2024-02-13",
        "20240213T000000",
        "13/02/2024",
        "2/13/24",
        "13.02.2024",
        "Feb 13, 2024",
        "13-Feb-2024",
        "2024年2月13日",
        "2024/2/13",
        "2024-02-13T01:00+01:00",
    ],
)
def test_dates(text):
    assert kind_of(cells(text)) == "date"
    assert as_dates(cells(text))[0] == 19766


def test_day_first_is_never_guessed():
    assert as_dates(cells("01/02/2024"), day_first=True)[0] == 19754
    with pytest.raises(InputError, match="day or month first"):
        as_dates(cells("01/02/2024"))
    with pytest.raises(InputError, match="row 2"):
        as_dates(cells("13/02/2024", "02/13/2024"))


@pytest.mark.parametrize(
    ("read", "values", "message"),
    [
        (as_numbers, ("1", "2", "about 3"), "'about 3' in row 3"),
        (as_numbers, (1, np.inf), "infinite"),
        (as_numbers, (1, None), "empty cell in row 2"),
        (as_yes_no, (0, 1, 2), "neither yes nor no"),
        (as_ids, ("a", None), "id is needed"),
        (as_ids, ([1], [2]), "lists"),
        (as_dates, ("2024-01-01", "2024-13-45"), "not a date"),
    ],
)
def test_bad_cells_are_named(read, values, message):
    with pytest.raises(InputError, match=message):
        read(cells(*values))


def test_one_bad_cell_does_not_change_the_kind():
    assert kind_of(cells("1", "2", "oops", "NA")) == "number"
    assert kind_of(cells("None", "NA", "oak")) == "category"
    assert kind_of(cells("02134", "98101")) == "category"
    assert kind_of(cells("Yes", "no", None)) == "yes_no"
    assert kind_of(cells("Jan", "May")) == "category"


def test_ids_are_the_same_whatever_the_dtype():
    assert as_ids(cells(7, 7.0, " 7", "007", 2**60 + 1)).tolist() == ["7", "7", "7", "007", str(2**60 + 1)]


def test_splits_respect_time_units_and_strata():
    table = pd.DataFrame({"day": np.arange(100)[::-1] // 3, "unit": np.arange(100) % 10})
    train, test = split_by_time(table, "day", 0.2)
    assert train.day.max() < test.day.min() and len(test) == 19
    train, test = split_by_unit(table, "unit", 0.2, seed=0)
    assert test.unit.nunique() == 2 and not set(train.unit) & set(test.unit)
    train, test = split_at_random(table, 0.2, 0, table.unit.to_numpy())
    assert (test.unit.value_counts() == 2).all() and sorted([*train.index, *test.index]) == list(range(100))
    with pytest.raises(InputError, match="between 0 and 1"):
        split_at_random(table, 20, 0)


def test_a_common_word_does_not_outvote_many_rare_numbers():
    assert kind_of(cells(*["unknown"] * 3000, *map(str, np.arange(20_000) / 7))) == "number"


def test_many_columns_are_read_as_each_would_be():
    table = pd.DataFrame({"Net pay": ["$1,200", ""], "b": [1, 2], "c": pd.array([None, 3], "Int64"), 7: [0.5, np.nan]})
    read = number_columns(table, pd.Index(["7", "net_pay", "c", "b"]))
    np.testing.assert_array_equal(read, [[0.5, 1200, np.nan, 1], [np.nan, np.nan, 3, 2]])
    with pytest.raises(InputError, match="'b' has 'inf' in row 2"):
        number_columns(table.assign(b=[1, np.inf]), pd.Index(["b"]))
    with pytest.raises(InputError, match="could mean any"):
        number_columns(table.assign(netpay=1), pd.Index(["net_pay"]))


def test_a_long_column_of_timestamps_is_read_as_its_parts_are():
    stamps = cells(*["2024-02-01", "2024-02-01 10:30", "2024-02-01T10:30:05.5+02:00"] * 1000)
    np.testing.assert_allclose(as_dates(stamps), np.tile(as_dates(stamps[:3]), 1000), rtol=0, atol=1e-9)
    with pytest.raises(InputError, match="'2024-02-31' in row 3,001"):
        as_dates(cells(*stamps, "2024-02-31"))
