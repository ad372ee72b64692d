"""The envs of a run: making them from a config, counting their episodes, and evaluating."""
