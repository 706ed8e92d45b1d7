"""Discover a cluster's hosts, and connect to its API through one of them."""
