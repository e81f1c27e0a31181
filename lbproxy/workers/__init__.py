"""Worker processes, and their link to the core."""
