"""What the lab simulates: kubelets, the Cilium operator and the agents."""
