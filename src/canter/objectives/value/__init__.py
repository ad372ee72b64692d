"""Estimators of returns and advantages."""

from canter.objectives.value.estimators import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator
from canter.objectives.value.vtrace import VTrace

__all__ = ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace"]
