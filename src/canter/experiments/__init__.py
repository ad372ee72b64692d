"""Many runs at once: seeds, sweeps and searches, and an honest report on them."""

from canter.experiments._report import Report, report
from canter.experiments._statistics import (
    Estimate,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)
from canter.experiments._study import resume_study, sweep
from canter.experiments._trial import Result

__all__ = [
    "Estimate",
    "Report",
    "Result",
    "interquartile_mean",
    "performance_profile",
    "probability_of_improvement",
    "report",
    "resume_study",
    "sweep",
]
