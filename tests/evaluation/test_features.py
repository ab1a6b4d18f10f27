from dataclasses import replace

import numpy as np

from ehrpipe.evaluation.features import BASIC_COLUMNS, CodeColumns, choose_codes, feature_matrix
from ehrpipe.evaluation.landmarks import read_landmarks
from tests.evaluation.cohorts import RISKY_CODE, Subject, Visit, draw_subjects, write_prepared

CODES = CodeColumns(history=np.array([8, 9]), current=np.array([9]))


def features(folder, subjects):
    prepared = write_prepared(folder, subjects)
    return feature_matrix(prepared, read_landmarks(prepared), CODES)


def test_codes_and_use_are_counted_within_the_subject_up_to_the_landmark(tmp_path):
    visits = [Visit([8, 9]), Visit([8], gap_days=300), Visit([9, 10], gap_days=100)]
    matrix = features(tmp_path, [Subject(visits)] * 4)
    # All tokens, the visit's tokens, code 8 so far, code 9 so far, code 9 now.
    counts = [[2, 2, 1, 1, 1], [3, 1, 2, 1, 0], [5, 2, 2, 2, 1]]
    assert matrix[:, BASIC_COLUMNS:].tolist() == counts * 4
    # Earlier visits, those of them in the past year, days since the previous one.
    use = [[0, 0, 0], [1, 1, 300], [2, 1, 100]]
    assert np.expm1(matrix[:, BASIC_COLUMNS - 3 : BASIC_COLUMNS]).round().tolist() == use * 4


def test_later_visits_change_no_feature(tmp_path):
    subjects = draw_subjects(40)
    cut = [replace(subject, visits=subject.visits[:2]) for subject in subjects]
    kept = [number < 2 for subject in subjects for number in range(len(subject.visits))]
    whole = features(tmp_path / "whole", subjects)
    np.testing.assert_array_equal(whole[kept], features(tmp_path / "cut", cut))


def test_the_code_that_carries_risk_is_chosen_first(tmp_path, monkeypatch):
    monkeypatch.setattr("ehrpipe.evaluation.features.MOST_CODE_COLUMNS", 2)
    prepared = write_prepared(tmp_path, draw_subjects(600))
    landmarks = read_landmarks(prepared)
    is_case = landmarks.event == 1
    chosen = choose_codes(prepared, landmarks, is_case - is_case.mean())
    assert (chosen.history.tolist(), chosen.current.tolist()) == ([RISKY_CODE], [RISKY_CODE])
