"""The Kubernetes API, through the `kubernetes` client and in plain dicts."""
