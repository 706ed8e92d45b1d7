"""Compute a plan from `Desired` and `Observed`. Nothing here writes to the cluster."""
