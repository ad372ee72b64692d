"""Settings: their types, their text, and their references to the user's own code."""
