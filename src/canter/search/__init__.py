"""Monte Carlo tree search over many roots at once, as a policy."""

from canter.search._matches import Match, play_match
from canter.search._models import LearnedModel
from canter.search._policies import GumbelSearch, PUCTSearch, UCTSearch

__all__ = ["GumbelSearch", "LearnedModel", "Match", "PUCTSearch", "UCTSearch", "play_match"]
