"""Continues a cut stream on another backend, if that can be proven right.

A `StreamRecording` keeps a stream's bytes as they pass, unread. After a cut, a `Transcript` reads
what the client has. A `Continuation` asks a backend for the rest, and checks by the token ids that
the backend reports that it goes on from exactly there. `resumption.py` ties these together.
"""
