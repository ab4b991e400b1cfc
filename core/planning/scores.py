import numpy as np
from numpy.typing import ArrayLike

from moorage.core.planning.table import Numbers

# Fine enough that a small pod still shows on a large node.
MAX_SCORE = 10_000


def normalize(scores: ArrayLike, *, reverse: bool = False, top: int = MAX_SCORE) -> Numbers:
    """Scale scores so that the highest is `top`, rounding down. With `reverse`, the highest gets 0 instead.

    If any score is negative, all are first raised so that the lowest is 0. Scores that are all 0 stay so.
    """
    scaled = np.asarray(scores, np.int64)
    lowest, highest = int(scaled.min(initial=0)), int(scaled.max(initial=0))
    if lowest:
        scaled = scaled - lowest
        highest = int(scaled.max())
    if highest:
        # Amounts of memory are large enough for the product to overflow.
        exact = scaled if highest * top < 2**63 else scaled.astype(object)
        scaled = (exact * top // highest).astype(np.int64, copy=False)
    return top - scaled if reverse else scaled
