"""L-BFGS for many convex problems at once, each with its own history, steps and end.

They share each pass over the data. As one problem, all would go at the pace of the slowest.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

from ehrpipe.evaluation.censoring import Floats
from ehrpipe.indices import Indices

HISTORY = 8
MOST_PASSES = 50
TOLERANCE = 0.01  # of the loss
SUFFICIENT_SHARE = 1e-4  # of the fall that the gradient promises

# From the numbers of some problems and a point for each, their losses and gradients.
Objective = Callable[[Indices, Floats], tuple[Floats, Floats]]


def minimise(objective: Objective, start: Floats) -> Floats:
    """`start` is (problems, unknowns). The curvature along each unknown should be about 1."""
    points, active = start.copy(), np.arange(len(start))
    losses, gradients = objective(active, points)
    history = deque[tuple[Floats, Floats, Floats]](maxlen=HISTORY)
    scale = 1 / np.maximum(np.sqrt(_dot(gradients, gradients)), 1)  # of the inverse curvature
    length = np.ones_like(scale)
    for _ in range(MOST_PASSES):
        steps = length * _direction(gradients, history, scale)
        tried, new_gradients = objective(active, points[active] + steps)
        promised, fall = -_dot(gradients, steps)[:, 0], losses - tried
        accepted = (fall >= SUFFICIENT_SHARE * promised)[:, None]

        # A step that went too far still tells the curvature along it.
        changes = new_gradients - gradients
        curvature = _dot(steps, changes)
        is_known = curvature > 1e-12
        history.append((steps, changes, is_known / np.maximum(curvature, 1e-12)))
        scale = np.where(is_known, curvature / (_dot(changes, changes) + 1e-30), scale)
        points[active] += steps * accepted
        losses = np.where(accepted[:, 0], tried, losses)
        gradients = np.where(accepted, new_gradients, gradients)
        length = np.where(accepted, 1, length / 2)

        if not (goes_on := promised > TOLERANCE).any():
            break
        if not goes_on.all():
            active, losses, gradients = active[goes_on], losses[goes_on], gradients[goes_on]
            scale, length = scale[goes_on], length[goes_on]
            history = deque(((s[goes_on], c[goes_on], i[goes_on]) for s, c, i in history), HISTORY)
    return points


def _direction(
    gradients: Floats, history: deque[tuple[Floats, Floats, Floats]], scale: Floats
) -> Floats:
    direction, shares = -gradients, []
    for steps, changes, inverse in reversed(history):
        shares.append(inverse * _dot(steps, direction))
        direction -= shares[-1] * changes
    direction *= scale
    for (steps, changes, inverse), share in zip(history, reversed(shares), strict=True):
        direction += (share - inverse * _dot(changes, direction)) * steps
    return direction


def _dot(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("pu,pu->p", first, second)[:, None])
