"""Chooses a backend for a prompt."""
