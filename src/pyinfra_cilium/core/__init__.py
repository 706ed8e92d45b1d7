"""Findings, plans and diffs, trees, YAML, addresses, masking and the settings model. It reaches no host."""
