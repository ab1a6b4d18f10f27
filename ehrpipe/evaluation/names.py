"""What the models that are compared are called."""

from typing import Literal

# `prior-use` is the linear family on age, sex and earlier visits alone. It serves as a baseline.
Learner = Literal["linear", "boosted", "prior-use"]

MEMBERS = {"behrt": "BEHRT", "linear": "the linear model", "boosted": "the boosted trees"}

# The baselines. The last is the member `boosted` again, under the name that scripts know it by.
NO_COVARIATES = "no covariates"
PRIOR_USE = "age, sex and prior use"
BOOSTING = "gradient boosting on code counts"
