"""Adapters for outside simulators."""
