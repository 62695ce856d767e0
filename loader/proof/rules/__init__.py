"""What each op does with the batch, a file for each family. An op with no rule is not proved."""

from opstage.loader.proof.rules import (  # noqa: F401 (importing a family enters its rules)
    attention,
    elementwise,
    images,
    indexing,
    making,
    ml,
    products,
    reductions,
    reshaping,
    sequences,
    slicing,
)
from opstage.loader.proof.rules.table import RULES

__all__ = ["RULES"]
