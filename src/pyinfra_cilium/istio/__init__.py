"""Istio beside Cilium, from the charts of its release archive."""
