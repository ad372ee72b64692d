"""The recipes' envs: where they come from, and the transforms that a config puts on them."""
