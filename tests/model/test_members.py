import numpy as np

from ehrpipe.model.members import choose_members
from tests.evaluation.cohorts import draw_landmarks

TUNING, TRUTH = draw_landmarks(2_000)
NEAR = TRUTH * np.random.default_rng(1).uniform(0.97, 1.03, TRUTH.shape)
FLAT = np.full_like(TRUTH, TRUTH.mean())


def choice(count=None, **risks):
    return choose_members({name: r[:count] for name, r in risks.items()}, TUNING[:count], [365])


def test_members_that_tuning_cannot_tell_from_the_best_are_averaged():
    chosen = choice(behrt=TRUTH, linear=NEAR)
    assert chosen.in_use == ("behrt", "linear")
    assert chosen.reason == (
        "The model in use is the mean of BEHRT and the linear model, "
        "because tuning cannot tell them apart."
    )


def test_a_member_that_is_clearly_worse_is_left_out_and_named():
    chosen = choice(behrt=FLAT, linear=NEAR, boosted=TRUTH)
    assert chosen.in_use == ("linear", "boosted")
    assert chosen.reason.endswith("because BEHRT did clearly worse on tuning.")


def test_a_few_dozen_events_choose_nothing():
    chosen = choice(150, behrt=1 - TRUTH, linear=TRUTH)
    assert chosen.in_use == ("behrt", "linear")
    assert "too few" in chosen.reason
