"""Reading a data set's reference answer. Apart from the grader, which is slow to import."""

import math
from decimal import Decimal


def final_answer(reference: object) -> str:
    """The answer itself, without a worked solution before GSM8K's ####. Empty if there is none."""
    if isinstance(reference, str):
        return reference.rpartition("####")[2].strip()
    if isinstance(reference, bool) or not isinstance(reference, int | float):
        return ""
    if isinstance(reference, float) and not math.isfinite(reference):
        return ""
    return format(Decimal(str(reference)), "f")  # LaTeX would read the e of 1e-05 as Euler's number
