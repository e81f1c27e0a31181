"""What operators see: logs, metrics, the trace log, the admin API and the dashboard."""
