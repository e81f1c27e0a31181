"""Runs the command line, as `python -m lbproxy`."""

from lbproxy.cli import main

raise SystemExit(main())
