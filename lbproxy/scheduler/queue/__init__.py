"""Orders the requests that wait for a backend."""
