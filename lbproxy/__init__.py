"""A prefix-aware, load-bounded reverse proxy for fleets of vLLM servers.

The names below are the whole public Python API: what a strategy or a queue order of your own
needs. Every module and every other name is private.
"""

from lbproxy.routing.backend import Backend
from lbproxy.routing.candidates import Candidates, Choice, Strategy
from lbproxy.routing.order import Place, QueueOrder
from lbproxy.routing.prompt import Prompt

__version__ = "0.1.0"
__all__ = ["Backend", "Candidates", "Choice", "Place", "Prompt", "QueueOrder", "Strategy"]
