"""A run's folder, and what is written there and shown while it trains."""
