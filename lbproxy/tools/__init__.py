"""One module for each `lbproxy` command: `add_arguments(parser)` and `run(args)`."""
