"""The `lbproxy check` command."""
