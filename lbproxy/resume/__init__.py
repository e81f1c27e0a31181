"""Continues a cut stream on another backend.

A `Tape` keeps a stream's bytes as they pass, unread. After a cut, a `Transcript` reads them, makes
the request for the rest, and rewrites the new events so that they follow on. There is one kind of
transcript for each API. `resumption.py` is the loop.
"""
