"""What `lbproxy demo` puts around the proxy: clients, and the dashboard's controls."""
