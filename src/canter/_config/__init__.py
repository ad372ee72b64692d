"""Typed settings, their text form, and the code that they name."""
