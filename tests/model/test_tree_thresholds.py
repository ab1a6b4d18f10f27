import numpy as np
import pytest

from ehrpipe.model.tabular.fit_trees import inner_range, thresholds_within
from ehrpipe.model.tabular.trees import Trees


@pytest.mark.parametrize(
    ("threshold", "kept"),
    [(9.5, -np.inf), (10.5, 10.5), (19.5, 19.5), (20.5, np.inf), (500, np.inf)],
)
def test_a_split_needs_eleven_subjects_on_each_side(threshold, kept):
    values = np.array([*range(30), *[731.0] * 40])  # the last subject has 40 landmarks
    ends = np.array([inner_range(values, np.arange(31), 11)])
    first = np.zeros(1, np.int32)
    trees = Trees(first, first[None], np.array([[threshold]]), np.zeros((1, 2)), first, first)
    assert thresholds_within(trees, ends).thresholds.item() == kept
