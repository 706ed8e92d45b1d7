"""Read a cluster. Nothing here writes."""
