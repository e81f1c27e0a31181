"""The queues in which requests wait for a backend, and the order in which they leave."""
