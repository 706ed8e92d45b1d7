"""Moving a running cluster from another CNI to Cilium."""
