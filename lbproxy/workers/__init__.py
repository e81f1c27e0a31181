"""Worker processes, which relay traffic while one core process keeps the shared state.

`calls.py` defines what each side may ask of the other, and a `Link` carries that. `RemoteCore` is
the worker's end, `Host` the core's, and `Workers` starts and replaces the processes.
"""
