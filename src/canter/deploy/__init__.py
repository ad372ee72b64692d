"""Using a trained policy: in Python, or as one file that runs without canter."""

from canter.deploy._exporting import export_policy
from canter.deploy._loading import load_policy

__all__ = ["export_policy", "load_policy"]
