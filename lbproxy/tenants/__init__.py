"""Keys, limits, usage and aliases."""
