from typing import get_args

import pytest
import torch

from ehrpipe.config.model import Pooling
from ehrpipe.model.behrt.token_encoder import VisitPooling

VISIT_IDS = torch.tensor([[0, 0, 0, 1, 1, 2, 0], [0, 1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0]])
MASK = torch.tensor([[1, 1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0]])
WIDTH = 4

every_method = pytest.mark.parametrize("method", get_args(Pooling))


def pooling_and_hidden(method):
    torch.manual_seed(0)
    pooling = VisitPooling(method, WIDTH)
    for weight in pooling.parameters():
        weight.data.normal_()
    return pooling, torch.randn(*MASK.shape, WIDTH, requires_grad=True)


def by_double_loop(pooling, hidden):
    pooled = torch.zeros(3, 3, WIDTH)
    for row in range(3):
        for visit in range(3):
            own = hidden[row, (VISIT_IDS[row] == visit) & (MASK[row] == 1)]
            if len(own):
                pooled[row, visit] = {
                    "mean": lambda x: x.mean(0),
                    "sqrt": lambda x: x.sum(0) / len(x) ** 0.5,
                    "max": lambda x: x.amax(0),
                    "attention": lambda x: (x @ pooling.query).softmax(0) @ x,
                    "cls": lambda x: x[0],
                }[pooling.method](own)
    return pooled


@every_method
def test_pooling_and_its_gradients_equal_a_double_loop(method):
    pooling, hidden = pooling_and_hidden(method)
    pooled, visit_mask = pooling(hidden, VISIT_IDS, MASK, 3)
    expected = by_double_loop(pooling, hidden)
    torch.testing.assert_close(pooled, expected)
    assert visit_mask.int().tolist() == [[1, 1, 1], [1, 1, 0], [0, 0, 0]]
    leaves, upstream = [hidden, *pooling.parameters()], torch.randn_like(pooled)
    torch.testing.assert_close(
        torch.autograd.grad(pooled, leaves, upstream),
        torch.autograd.grad(expected, leaves, upstream),
    )


def test_the_gradient_of_the_mean_is_one_over_the_count():
    pooling, hidden = pooling_and_hidden("mean")
    pooling(hidden, VISIT_IDS, MASK, 3).embeddings.sum().backward()
    expected = [[1 / 3] * 3 + [1 / 2] * 2 + [1, 0], [1] + [1 / 3] * 3 + [0] * 3, [0] * 7]
    torch.testing.assert_close(hidden.grad, torch.tensor(expected)[..., None].expand_as(hidden))


@every_method
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_garbage_under_mask_0_reaches_no_visit_and_no_gradient(method, garbage):
    pooling, hidden = pooling_and_hidden(method)
    dirty = hidden.detach().masked_fill(MASK[..., None] == 0, garbage).requires_grad_()

    def outcome(tokens, visit_ids):
        pooled = pooling(tokens, visit_ids, MASK, 3).embeddings
        return pooled, torch.autograd.grad(pooled.square().sum(), [tokens, *pooling.parameters()])

    torch.testing.assert_close(
        outcome(dirty, VISIT_IDS.masked_fill(MASK == 0, -999)),
        outcome(hidden, VISIT_IDS),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_long_visit_in_half_precision_is_pooled_in_float32(dtype):
    hidden = torch.full((1, 512, WIDTH), 200.0, dtype=dtype)
    visit_ids = torch.zeros(1, 512, dtype=torch.int64)
    pooled = VisitPooling("mean", WIDTH)(hidden, visit_ids, visit_ids + 1, 2).embeddings
    assert (pooled.dtype, pooled.tolist()) == (torch.float32, [[[200] * WIDTH, [0] * WIDTH]])
