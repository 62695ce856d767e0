"""Settings under which Hypothesis tries the same examples in every run."""

from hypothesis import settings
from hypothesis.internal.conjecture import providers

# Even when derandomized, it draws some values from the literals of whichever of our modules have
# been imported so far, so the order of tests would choose the examples. It has no setting for that.
providers._get_local_constants = providers.Constants


def seeded(examples, derandomize=True, **more):
    return settings(
        max_examples=examples, derandomize=derandomize, database=None, deadline=None, **more
    )
