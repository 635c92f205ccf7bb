"""The posterior, and the Pyro models."""
