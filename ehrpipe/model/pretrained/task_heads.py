"""A task's risks from the pretrained heads: which targets make up each cause, and their scale."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from ehrpipe.config.task import Outcome, Task
from ehrpipe.errors import UsageError
from ehrpipe.model.behrt.network import Behrt, ReadTarget
from ehrpipe.model.hazards import exposure
from ehrpipe.model.pretrained.heads import FIRST, REPEAT, Pretrained
from ehrpipe.model.pretrained.targets import DEATH, FEWEST_SUBJECTS, MOST_CODES, VISIT, Targets
from ehrpipe.tensors.batch import Batch
from ehrpipe.tensors.vocabulary import Vocabulary

# How far `tuning` may move a score's slope from 1, and a cause's level from that of `train`.
SLOPE_SPREAD, LEVEL_SPREAD = 0.15, 0.15


def _targets_of(part: Outcome, targets: Targets, vocabulary: Vocabulary) -> list[str]:
    """Empty where they would not add up to it."""
    if part.event == "death":
        return [DEATH] if targets.has_deaths else []
    if part.event == "next_visit":
        named = {kind.lower() for kind in part.visit_kinds}
        return [VISIT + kind for kind in targets.kinds if not named or kind.lower() in named]
    covering = vocabulary.covering(part.codes, part.prefixes) if part.is_plain else None
    # A code that is too rare to be a target adds little to its set's hazard.
    return [
        name for code in covering or () if (name := vocabulary.base_codes[code]) in targets.codes
    ]


def read_targets(task: Task, pretrained: Pretrained) -> list[ReadTarget]:
    """Those that recur come first. An outcome that no head covers has none."""
    targets, causes, found = pretrained.targets, max(task.outcome_causes), list[ReadTarget]()
    may_be_in_stay = task.landmarks.kind != "visit_end"
    for number, name in enumerate(task.outcome_names):
        parts = task.parts(name)
        each = [_targets_of(part, targets, pretrained.vocabulary) for part in parts]
        # A head gives the time to the next visit's end, which inside a stay is that stay's own.
        is_misread = may_be_in_stay and any(part.event == "next_visit" for part in parts)
        for part, names in zip(parts, each, strict=True) if all(each) and not is_misread else ():
            recurs = part.event == "code" and (part.recurrent or part.once_per is not None)
            found += [ReadTarget(target, number * causes, recurs) for target in names]
        if task.outcome_causes[number] > 1:
            in_stay = all(part.until for part in parts)  # then the next visit to end is that stay
            rival = Outcome(event="next_visit" if in_stay else "death")
            names = _targets_of(rival, targets, pretrained.vocabulary)
            found += [ReadTarget(target, number * causes + 1, False) for target in names]
    return sorted(dict.fromkeys(found), key=lambda target: not target.recurs)


def refuse_uncovered(task: Task, read: list[ReadTarget]) -> None:
    causes, covered = max(task.outcome_causes), {target.cause for target in read}
    names = [f'"{name}"' for n, name in enumerate(task.outcome_names) if n * causes not in covered]
    if names:
        raise UsageError(
            f"model.kind: is pretrained, but no pretrained head covers {', '.join(names)}. There "
            f"are heads for death, the next visit after a discharge and the {MOST_CODES:,} "
            f"commonest input codes, each if {FEWEST_SUBJECTS} subjects of train have it. There is "
            "none for a test of values, or a set with `block` or `at_least`. Leave out model.kind, "
            "so that a model is trained."
        )


@torch.no_grad()
def copy_heads(network: Behrt, pretrained: Pretrained) -> None:
    reading = network.reading
    assert reading is not None
    rows = [pretrained.targets.names.index(target.name) for target in reading.targets]
    weights = pretrained.weights()[rows]
    rates, recurring = pretrained.mean_log_rates(network.edges_days[-1])[rows], len(reading.repeat)
    reading.first.copy_(weights[:, FIRST])
    reading.first_bias.copy_(rates[:, FIRST])
    reading.repeat.copy_(weights[:recurring, REPEAT])
    reading.repeat_bias.copy_(rates[:recurring, REPEAT])
    reading.per_count.copy_(pretrained.per_count[rows][:recurring])


@torch.no_grad()
def scale_scores(network: Behrt, batches: Iterable[Batch]) -> None:
    """Gives each cause's score a slope and a level, from landmarks that pretraining never saw.

    The network's baseline must hold the crude rates, against which this is a Poisson regression.
    """
    reading, causes = network.reading, network.has_cause.shape[1]
    assert reading is not None
    crude = torch.unflatten(functional.softplus(network.head.baseline), 1, (-1, causes))
    parts = []
    for batch in batches:
        batch = batch.to(crude.device)
        at = batch.inputs, batch.landmark_rows, batch.landmark_visits
        spent = exposure(batch.outcome_duration_days.flatten(), network.edges)
        spent = torch.unflatten(spent, 0, batch.outcome_event.shape)
        events = batch.outcome_event[..., None] == torch.arange(1, causes + 1, device=crude.device)
        expected = torch.einsum("nok,koc->noc", spent, crude)
        parts.append(
            (network.read(network.embed(*at), *at), expected.flatten(1), events.flatten(1))
        )
    scores, expected, events = (torch.cat(own).double() for own in zip(*parts, strict=True))
    # Then a score of 0 is the crude rate.
    centre = ((expected * scores.exp()).sum(0) / expected.sum(0)).log()
    centre = torch.where(centre.isfinite(), centre, scores.mean(0))
    level, slope = _regressed(scores - centre, expected, events)

    shift = reading.of_cause @ centre.float()
    reading.first_bias.sub_(shift)
    reading.repeat_bias.sub_(shift[: len(reading.repeat)])
    reading.slope_baseline.copy_(slope)
    network.head.baseline.add_(level.float() * reading.of_cause.any(0))


def _regressed(scores: Tensor, expected: Tensor, events: Tensor) -> Tensor:
    """(2, causes), by Newton's method. The three are (landmarks, causes)."""
    prior = scores.new_tensor([0, 1]).expand(scores.shape[1], 2)
    precision = torch.diag(scores.new_tensor([LEVEL_SPREAD, SLOPE_SPREAD]) ** -2)
    design, fitted = torch.stack([torch.ones_like(scores), scores], dim=2), prior
    for _ in range(12):
        means = expected * (design * fitted).sum(2).exp()
        gradient = torch.einsum("nc,nci->ci", events - means, design) - (fitted - prior) @ precision
        curvature = torch.einsum("nci,ncj->cij", design * means[..., None], design) + precision
        fitted = fitted + torch.linalg.solve(curvature, gradient).clamp(-0.5, 0.5)
    return fitted.T
