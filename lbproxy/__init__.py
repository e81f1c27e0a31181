"""A prefix-aware, load-bounded reverse proxy for fleets of vLLM servers.

The names below are the whole public Python API: what a strategy or a queue order of your own
needs. Every module and every other name is private.
"""

from lbproxy.scheduler.backend import Backend
from lbproxy.scheduler.placement.candidates import Candidates, Choice, Strategy
from lbproxy.scheduler.prompt import Prompt
from lbproxy.scheduler.queue.order import Place, QueueOrder

__version__ = "0.1.0"
__all__ = ["Backend", "Candidates", "Choice", "Place", "Prompt", "QueueOrder", "Strategy"]
