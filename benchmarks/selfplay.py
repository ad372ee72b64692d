"""What `canter train alphazero` learns with its defaults, and in how many CPU seconds."""

import argparse
import sys
import time
from pathlib import Path

import torch
from common import header, row

from canter._config.text import parse_settings
from canter.envs.native import ConnectFour
from canter.search import UCTSearch, play_match
from canter.trainers import AlphaZeroTrainer

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from board_games import games_lost

GAMES = 200


def tic_tac_toe(policy):
    """Games lost as first / as second player, over every line that an opponent can play."""
    return [" / ".join(map(str, games_lost(own))) for own in (policy, policy.network)]


def connect_four(policy):
    """Wins / draws / losses against UCT, for each pair of the agent's and UCT's simulations."""
    game, own, cells = ConnectFour(), policy.simulations, []
    for mine, theirs in (own, own), (10 * own, 10 * own), (own, 10 * own):
        policy.simulations = mine
        match = play_match(game, policy, UCTSearch(game, theirs), GAMES)
        cells.append(f"{match.wins} / {match.draws} / {match.losses}")
    return cells


TESTS = {
    "TicTacToe": (tic_tac_toe, "Lines lost, first / second", "By the network alone"),
    "ConnectFour": (connect_four, "Won / drawn / lost", "Both with 10x", "Only UCT with 10x"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=TESTS)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    test, *columns = TESTS[arguments.game]
    torch.set_num_threads(1)
    header("Seed", "Frames", "CPU seconds", *columns, packages=("torch", "numba"))
    for seed in arguments.seeds:
        settings = parse_settings(arguments.settings) | {"seed": seed}
        start = time.process_time()
        with AlphaZeroTrainer(f"native/{arguments.game}", progress=False, **settings) as trainer:
            trainer.train()
        seconds = time.process_time() - start
        torch.manual_seed(seed)
        with torch.no_grad():
            row(seed, f"{trainer.frames:,}", f"{seconds:.0f}", *test(trainer.policy))
