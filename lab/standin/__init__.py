"""Our own small CLI, chart and CRDs, for when the upstream ones are not given."""
