"""Envs that are made of tensor operations, and so run on any device."""

from canter.envs.native.classic import CartPole, Pendulum
from canter.envs.native.games import ConnectFour, TicTacToe

__all__ = ["CartPole", "ConnectFour", "Pendulum", "TicTacToe"]
