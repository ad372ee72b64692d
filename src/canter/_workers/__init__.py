"""The one pool of worker processes, with its shared memory. It needs Linux or macOS.

A worker is a fresh interpreter, not a fork: a fork hangs once torch has run threads. It never
imports the main script, so that needs no guard.
"""
