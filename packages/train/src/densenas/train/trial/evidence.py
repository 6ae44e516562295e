"""Whether a linear probe's scores show that an augmentation keeps every class what it is."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from densenas.core.spaces.encoding import Array
from densenas.data.files.stores import Indices
from densenas.train.trial.probe import balanced_percent

# In standard errors. The second is for any of many pairs of classes.
_LIKELY, _SURE = 2.0, 3.0
_FEWEST_GROUPS = 3
# Two classes are confused if they likely keep less than this share of what parts them.
_KEPT_APART = 0.5
# How many times the errors each may cause. Crops are a little harder in any case.
_MIRRORED_ERRORS, _CROPPED_ERRORS = 1.15, 1.5
# The share of its lead over chance that a classifier must keep in crops.
_KEPT_IN_CROPS = 0.85


@dataclass(frozen=True)
class Evidence:
    """`plain` holds the scores [image, class] of a classifier that learnt from unchanged images."""

    labels: Indices
    groups: Indices
    plain: Array

    def percent(self, scores: Array) -> float:
        return balanced_percent(self.labels, scores.argmax(1) == self.labels)

    def _margins(self, scores: Array) -> tuple[Array, Array]:
        """[class, other class]: the mean lead of the first in its own images, and its variance."""
        means, variances = np.zeros((2, scores.shape[1], scores.shape[1]))
        for label in np.unique(self.labels):
            own = self.labels == label
            leads = scores[own, label, None] - scores[own]
            means[label] = leads.mean(0)
            variances[label] = leads.var(0) / max(len(np.unique(self.groups[own])) - 1, 1)
        return means, variances

    def _apart(self, scores: Array) -> tuple[Array, Array]:
        """How far each two classes lie apart, whichever the classifier favours, and its error."""
        means, variances = self._margins(scores)
        return means + means.T, np.sqrt(variances + variances.T)

    @cached_property
    def unrecognised(self) -> list[int]:
        """The classes that it cannot tell from the rest. Nothing can be shown of those."""
        found = []
        for label in np.unique(self.labels).tolist():
            sides = [self.labels == label, self.labels != label]
            counts = [len(np.unique(self.groups[side])) for side in sides]
            if min(counts) < _FEWEST_GROUPS:
                found.append(label)
                continue
            own, rest = (self.plain[side, label] for side in sides)
            error = math.sqrt(own.var() / counts[0] + rest.var() / counts[1])
            found += [label] * bool(own.mean() - rest.mean() <= _LIKELY * error)
        return found

    def _is_harmless(self, changed: Array, most_errors: float) -> bool:
        apart, error = self._apart(self.plain)
        spare, spare_error = self._apart(changed - _KEPT_APART * self.plain)
        confused = (apart > _SURE * error) & (spare < -_LIKELY * spare_error)
        errors, plain_errors = (100 - self.percent(scores) for scores in (changed, self.plain))
        return not (
            self.unrecognised or confused.any() or errors > most_errors * plain_errors + 1.5
        )

    def allows_mirroring(self, scores: Array) -> bool:
        """These are of the unchanged images, by one that also learnt from mirrored ones."""
        return self._is_harmless(scores, _MIRRORED_ERRORS)

    def allows_crops(self, scores: Array) -> bool:
        """These are of crops. A classifier that hardly sees a defect cannot miss it in a crop."""
        in_class = [self.labels == label for label in np.unique(self.labels)]
        right = self.plain.argmax(1) == self.labels
        recalls = np.array([right[members].mean() for members in in_class])
        parts = [len(np.unique(self.groups[members])) for members in in_class]
        error_percent = 100 * math.sqrt(np.sum(recalls * (1 - recalls) / parts)) / len(parts)
        lead, plain_lead = (self.percent(s) - 100 / len(parts) for s in (scores, self.plain))
        would_show = (1 - _KEPT_IN_CROPS) * plain_lead > error_percent
        keeps_lead = lead >= _KEPT_IN_CROPS * plain_lead
        return would_show and keeps_lead and self._is_harmless(scores, _CROPPED_ERRORS)
