"""A model of a vLLM fleet, for comparing strategies and settings without GPUs.

An `Engine` models one vLLM server. A `Workload`, built in or read from a trace, is played by
`simulate` through the real scheduler onto engines that share a `VirtualClock`. The same engine
runs on an asyncio loop behind the HTTP servers of `lbproxy demo`.
"""
