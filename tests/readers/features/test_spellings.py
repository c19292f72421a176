"""A growing table's ids, beside their text."""

import pytest

from embedline.readers import open_data
from tests.support.logs import contents, reference_hash


@pytest.mark.parametrize(
    ("cells", "options", "texts"),
    [
        (["a| b", "NA", "['a', 'c d']"], {}, {"a", "b", "c d"}),
        (["a,NA", "?", "b|c"], {"bag_separator": ",", "missing": ["?"]}, {"a", "NA", "b|c"}),
        ([["a b"], [], ["c"]], {"bag_separator": " "}, {"a b", "c"}),
    ],
)
def test_each_id_has_its_text_and_its_whole_hash(cells, options, texts):
    data = open_data({"label": [0, 1, 0], "x": cells}, growing=True, **options)
    (block,) = data.spellings()
    keys = dict(zip(*block["x"].to_pydict().values(), strict=True))
    assert {text: key % 2**64 for text, key in keys.items()} == {
        t: reference_hash(t) for t in texts
    }
    assert set(contents(data)[3]) == set(keys.values()) and data.encoding.sparse[0].rows is None


def test_a_time_is_known_by_its_name_or_its_cells():
    table = {"label": [0, 1], "x": ["a", "b"], "ts": [1, 2], "when": ["2024-05-01", "2024-05-02"]}
    assert open_data(table).time_columns == ["ts", "when"]
