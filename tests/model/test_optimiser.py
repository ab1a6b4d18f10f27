import pytest
import torch

from ehrpipe.model.behrt.optimiser import AdamW, Muon, orthogonalised


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_steps_match_those_of_torchs_own_muon(shape):
    torch.manual_seed(0)
    start = torch.randn(2, *shape) / 10
    ours, theirs = ([weight.clone().requires_grad_() for weight in start] for _ in range(2))
    muon = Muon(ours)
    reference = torch.optim.Muon(theirs, lr=0.04, weight_decay=0.3, adjust_lr_fn="match_rms_adamw")
    for gradients in torch.randn(4, 2, *shape):
        for weight, gradient in zip(ours + theirs, [*gradients, *gradients], strict=True):
            weight.grad = gradient.clone()
        muon.step(0.01, 1.2)
        reference.step()
    moved, expected = torch.stack(ours) - start, torch.stack(theirs) - start
    assert (moved - expected).norm() < 0.03 * expected.norm()  # theirs is in bf16


def test_steps_match_those_of_torchs_own_adamw():
    torch.manual_seed(0)
    ours, theirs = (torch.ones(3, 4, requires_grad=True) for _ in range(2))
    adamw, reference = AdamW([ours], 0.3), torch.optim.AdamW([theirs], lr=0.04, weight_decay=0.3)
    for gradient in torch.randn(4, 3, 4):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        adamw.step(0.04)
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_a_gradient_of_zero_gives_no_step():
    assert not orthogonalised(torch.zeros(1, 4, 6)).any()
