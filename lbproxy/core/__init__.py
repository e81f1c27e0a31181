"""Beyond one process.

*Workers* relay traffic on one machine, each over a `Link` to the one process that schedules.
*Replicas* are whole proxies on several machines, which tell each other their load through Redis.
"""
