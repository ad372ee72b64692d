"""The recipes' networks, sized from an env's specs."""
