"""Scriptable backends and a proxy to put before them, all on loopback sockets."""
