"""How many random cases a property test plays."""

import os


def seeds(count, *, in_ci):
    """CI has a time limit, and so plays only the first of the cases that `make test` does."""
    return range(in_ci if os.environ.get("CI") else count)
