"""The ready-made trainers: one file for each algorithm, with its config."""
