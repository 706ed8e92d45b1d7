"""The k3s deploy: from bare hosts to a cluster that is ready for Cilium."""
