"""The data behind `/admin/status` and the dashboard."""
