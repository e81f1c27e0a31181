"""Makes conversations wait while the caches cannot keep them all."""
