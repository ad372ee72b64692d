"""Envs that are made of tensor operations. They run on any device, and inside a captured graph."""

from canter.envs.native.classic import CartPole, Pendulum

__all__ = ["CartPole", "Pendulum"]
