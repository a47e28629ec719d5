"""The checks that our learners and sets pass, for yours. Each raises an `AssertionError`."""

from curvoco.testing.learner import check_learner
from curvoco.testing.sets import check_set

__all__ = ["check_learner", "check_set"]
