import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrometer.data import batches
from pyrometer.data.encoder import UNSEEN, Encoder
from pyrometer.data.records import pack, unpack
from pyrometer.data.tables import read_table
from pyrometer.data.writing import write_table
from pyrometer.errors import InputError

seeded = settings(max_examples=30, derandomize=True, deadline=None, database=None)
WORDS = ["NA", "None", "007", "7", "a b", "é", '"q"', "x,y", "北京"]


@st.composite
def tables(draw):
    rows = draw(st.integers(2, 12))

    def cells(strategy):
        return draw(st.lists(strategy, min_size=rows, max_size=rows))

    size = draw(st.sampled_from([1e-200, 1, 1e200]))
    return pd.DataFrame(
        {
            "amount": size * np.array(cells(st.integers(-999, 999) | st.just(np.nan))),
            "word": cells(st.sampled_from(WORDS)),
            "flag": cells(st.booleans()),
            "day": np.datetime64("2020-01-01") + np.array(cells(st.integers(0, 2000))),
        }
    )


def same(one, other):
    np.testing.assert_allclose(one.numbers, other.numbers, atol=1e-9)
    np.testing.assert_array_equal(one.codes, other.codes)


@seeded
@given(tables())
def test_numbers_are_standardised_and_levels_read_back(table):
    encoder = Encoder.learn(table, categorical=["word"])
    rows = encoder.encode(table)
    for values in rows.numbers.T:
        assert abs(np.nanmean(values)) < 1e-9
        assert round(np.nanstd(values), 9) in (0, 1)
    assert encoder.categories[0].original(rows.codes[:, 0]).tolist() == table.word.tolist()


@seeded
@given(tables(), st.randoms())
def test_a_row_is_encoded_alike_in_any_company_and_after_saving(table, random):
    encoder, arrays = Encoder.learn(table, categorical=["word"]), []
    restored = unpack(pack(encoder, arrays), arrays)
    row = random.randrange(len(table))
    moved = table[random.sample(list(table), 4)].rename(columns=str.upper).assign(extra="x")[row : row + 1]
    same(restored.encode(moved), encoder.encode(table)[[row]])


@seeded
@given(table=tables(), suffix=st.sampled_from(["csv", "tsv", "parquet"]))
def test_a_file_is_encoded_as_its_table(tmp_path_factory, table, suffix):
    path = tmp_path_factory.getbasetemp() / f"encoded.{suffix}"
    write_table(table, path)
    encoder = Encoder.learn(table, categorical=["word"])
    same(encoder.encode(read_table(path)), encoder.encode(table))


@seeded
@given(tables(), tables())
def test_new_levels_come_after_the_old(first, second):
    encoder = Encoder.learn(first, ["amount"], ["word"])
    before = encoder.encode(second).codes
    grown, rows = encoder.grow(second)
    same(grown.encode(first), encoder.encode(first))
    same(grown.encode(second), rows)
    assert ((before[:, 0] == UNSEEN) == ~second.word.isin(first.word)).all() and (rows.codes != UNSEEN).all()
    assert (encoder.encode(second).codes == before).all()


def test_columns_with_no_information_are_left_out_and_named():
    table = pd.DataFrame({"x": range(30), "one": 1, "none": None, "address": [f"{i} High St" for i in range(30)]})
    assert list(Encoder.learn(table).remarks) == ["one", "none", "address"]


def test_spellings_of_a_word_are_one_level_but_not_those_of_an_id():
    table = pd.DataFrame({"word": ["car", "Car", "ｃａｒ.", "car", "van"], "user": ["aB", "Ab", "ab", "ab", "c"]})
    word, user = Encoder.learn(table, ids=["user"]).categories
    assert word.levels == ["car", "van"] and word.read(table).tolist() == [0, 0, 0, 0, 1]
    assert user.levels == ["Ab", "aB", "ab", "c"]


def test_a_bad_cell_is_an_error():
    with pytest.raises(InputError, match="'tbc' in row 3"):
        Encoder.learn(pd.DataFrame({"x": ["1", "2", "tbc"]}))


def test_batches_shuffle_a_sorted_file_and_lose_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MOST_ROWS", 100)
    monkeypatch.setattr(batches, "_BATCH_CELLS", 300)
    table = pd.DataFrame({"x": np.arange(1000), "word": pd.Categorical(np.repeat(["a", "b"], 500))})
    table.to_parquet(tmp_path / "t.parquet", row_group_size=200)
    data = batches.read_batches(tmp_path / "t.parquet")
    parts = list(batches.shuffled(data, 250))
    assert all(0.35 < (part.word == "a").mean() < 0.65 for part in parts)
    assert sorted(pd.concat(parts).x) == list(range(1000))
    part = batches.sample(data.take(np.arange(500, 1000)), 10)
    assert 3 < len(part) < 20 and (part.x == part.index).all() and part.x.min() >= 500


def test_small_units_stay_whole_and_large_ones_are_spread():
    table = pd.DataFrame({"user": np.minimum(np.arange(8000) // 4, 1000)})
    users = [set(part.user) for part in batches.shuffled(table, 2000, "user")]
    assert set.intersection(*users) == {1000} and sum(map(len, users)) == 1000 + len(users)


@pytest.mark.parametrize("name", ["ID", "loan_id", "CustomerID", "Unnamed: 0", "index"])
@pytest.mark.parametrize("dtype", [int, float, str])
def test_numbered_rows_do_not_give_away_a_sorted_target(name, dtype):
    encoder = Encoder.learn(pd.DataFrame({name: np.arange(50).astype(dtype), "paid": range(50)}))
    assert [each.name for each in encoder.numbers] == ["paid"] and not encoder.categories


@pytest.mark.parametrize("level", ["02134", "2.0", "1.10", "5%", "N/A", "?", "7", "007"])
def test_a_level_alone_in_a_file_is_still_itself(tmp_path, level):
    table = pd.DataFrame({"code": ["02134", "2.0", "1.10", "5%", "N/A", "?", "7", "007", "beta"], "x": 1})
    category = Encoder.learn(table, categorical=["code"]).categories[0]
    table[table.code == level].to_csv(tmp_path / "row.csv", index=False)
    assert category.original(category.read(read_table(tmp_path / "row.csv"))).tolist() == [level]
    assert category.read(pd.DataFrame({"code": [2134, 8]})).tolist() == [category.levels.index("02134"), UNSEEN]
    assert category.read(pd.DataFrame({"code": ["2134"]})).tolist() == [UNSEEN]
