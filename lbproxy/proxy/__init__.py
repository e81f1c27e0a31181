"""The request path: the server, the handler and the client's side."""
