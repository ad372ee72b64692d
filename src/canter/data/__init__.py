"""How experience is described and kept."""
