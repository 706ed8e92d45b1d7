"""Apply transactions, store their progress, and roll back those that fail. It knows nothing of Cilium."""
