"""The admin API, fleet commands and the dashboard."""
