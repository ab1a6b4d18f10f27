import math

import pytest
import torch

from ehrpipe.model.hazards import (
    crude_logits,
    event_cells,
    exposure,
    hazard_loss,
)
from ehrpipe.model.risks import incidence_by_cause, time_bins

EDGES = torch.tensor([0.0, 10, 30])
YEAR = torch.tensor(time_bins((30, 90, 365))).float()
DAILY_RATES = torch.tensor([0.0015, 0.001])


def cumulative_incidence(logits):
    return torch.from_numpy(incidence_by_cause(logits.double().numpy()))


def logits_of(hazards):
    return torch.as_tensor(hazards).expm1().log()


def competing_cohort(count):
    """Constant hazards of two causes, with heavy censoring."""
    torch.manual_seed(0)
    times = torch.empty(count, 3).exponential_() / torch.tensor([0.002, *DAILY_RATES])
    duration_days, event = times.min(1)
    return duration_days.clamp(max=365), event * (duration_days <= 365)


@pytest.mark.parametrize(
    ("horizons", "edges"),
    [
        ((30, 90, 365), (0, 3, 7, 14, 30, 60, 90, 180, 270, 365)),
        ((30,), (0, 3, 7, 14, 30)),
        ((1,), (0, 1)),
        ((45, 28), (0, 3, 7, 14, 28, 45)),
        ((1826,), (0, 3, 7, 14, 30, 60, 90, 180, 270, 365, 730, 1095, 1460, 1826)),
    ],
)
def test_every_horizon_is_the_edge_of_a_bin(horizons, edges):
    assert time_bins(horizons) == edges


def test_with_one_bin_and_one_cause_the_risk_is_the_sigmoid():
    logits = torch.linspace(-30, 15, 46).double()
    torch.testing.assert_close(
        cumulative_incidence(logits[:, None, None])[:, 0, 0], logits.sigmoid()
    )


@pytest.mark.parametrize(
    ("duration_days", "event", "loss"),
    [
        pytest.param(0, 0, 0, id="censored at once"),
        pytest.param(0, 1, -math.log(0.1), id="an event at once"),
        pytest.param(5, 0, 0.15, id="censored within a bin"),
        pytest.param(10, 1, 0.3 - math.log(0.1), id="an event on an edge is in the earlier bin"),
        pytest.param(15, 2, 0.3 + 0.7 / 4 - math.log(0.4), id="the competing event"),
        pytest.param(30, 1, 1 - math.log(0.3), id="an event at the horizon"),
        pytest.param(30, 0, 1, id="event-free"),
    ],
)
def test_the_loss_is_exposure_times_hazard_less_the_log_of_the_event(duration_days, event, loss):
    logits = logits_of([[[0.1, 0.2], [0.3, 0.4]]])
    actual = hazard_loss(logits, torch.tensor([duration_days]), torch.tensor([event]), EDGES)
    assert actual.item() == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [-1000.0, -100.0, 6.25, 1000.0])
def test_extreme_logits_give_a_finite_loss_a_useful_gradient_and_a_risk(dtype, value):
    logits = torch.full((2, 2, 1), value, dtype=dtype, requires_grad=True)
    loss = hazard_loss(logits, torch.tensor([5.0, 30.0]), torch.tensor([1, 0]), EDGES)
    loss.sum().backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite().all() and logits.grad.isfinite().all()
    assert logits.grad[0, 0, 0] * value > 0
    risk = cumulative_incidence(logits.detach())
    assert ((risk >= 0) & (risk <= 1)).all()


def test_crude_rates_recover_the_true_incidence_despite_censoring_and_competition():
    duration_days, event = competing_cohort(60_000)
    events = event_cells(duration_days, event, YEAR, 2).sum(0)
    logits = crude_logits(events, exposure(duration_days, YEAR).sum(0), YEAR)
    total = DAILY_RATES.sum()
    truth = DAILY_RATES / total * -torch.expm1(-total * YEAR[1:, None])
    torch.testing.assert_close(
        cumulative_incidence(logits[None])[0].float(), truth, atol=0.006, rtol=0
    )


def test_crude_rates_are_finite_with_no_event_and_no_follow_up():
    assert crude_logits(torch.zeros(2, 2), torch.zeros(2), EDGES).isfinite().all()
