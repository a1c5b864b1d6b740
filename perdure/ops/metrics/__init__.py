"""Prometheus metrics. Only a process that serves them imports prometheus-client."""
