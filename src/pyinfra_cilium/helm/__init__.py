"""Helm's releases: their records, drift, one rollout and one way back."""
