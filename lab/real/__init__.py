"""Real nodes on one machine, for `make e2e`. See lab/README.md."""
