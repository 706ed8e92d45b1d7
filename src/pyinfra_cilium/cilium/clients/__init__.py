"""The clients of one cluster: the CLI, the charts and the agents."""
