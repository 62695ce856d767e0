"""For the tests of a program that uses opstage. Listing it in `pytest_plugins` adds fixtures.

PYTEST_DONT_REWRITE, or pytest would warn if a conftest.py imports from it first.
"""

from opstage.testing.fakes import FakeModel
from opstage.testing.leaks import checked_runtime

__all__ = ["FakeModel", "checked_runtime"]

pytest_plugins = ["opstage.testing.fixtures"]
