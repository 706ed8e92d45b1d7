"""All that knows pyinfra's two passes: it runs a workflow as an operation."""
