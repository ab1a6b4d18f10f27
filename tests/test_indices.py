"""The sorts that pack two numbers into one word, at the edges of that word."""

import numpy as np
import pytest

from ehrpipe.indices import sorted_pairs, stable_order


@pytest.mark.parametrize("largest", [5, 2**62])
def test_equal_keys_keep_their_order_also_where_no_index_fits_beside_them(largest):
    assert stable_order(np.array([largest, 1, largest, 0, 1])).tolist() == [3, 1, 4, 0, 2]


@pytest.mark.parametrize("bits", [(0, 0), (0, 32), (32, 0), (16, 16), (16, 17), (32, 32)])
def test_pairs_sort_as_tuples_do(bits):
    random = np.random.default_rng(0)
    first, second = (random.choice([0, 2**count // 2, 2**count - 1], 50) for count in bits)
    pairs = sorted(zip(first.tolist(), second.tolist(), strict=True))
    assert list(zip(*sorted_pairs(first, second), strict=True)) == pairs


def test_no_pairs_give_no_pairs():
    none = np.array([], dtype=np.int64)
    assert [len(half) for half in sorted_pairs(none, none)] == [0, 0]
