"""What a host and its cluster have now."""
