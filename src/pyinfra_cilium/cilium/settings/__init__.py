"""Cilium's inventory variables."""
