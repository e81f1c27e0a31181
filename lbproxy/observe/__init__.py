"""What operators see: the log, the metrics, the trace log and spans."""
