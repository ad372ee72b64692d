"""Rollouts merged into trees."""
