"""From settings to Helm values."""
