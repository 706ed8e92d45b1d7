"""The objects beside the release: building them from settings, and reading what Cilium says of them."""
