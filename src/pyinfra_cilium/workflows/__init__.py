"""The workflows for objects and workloads of any kind."""
