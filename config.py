"""pyinfra reads this file before it connects to the hosts."""

from pyinfra_cilium.prompts import defer_connect_prompt

# Lets deploys/status.py report a host that is down, in a job without a terminal and without -y.
defer_connect_prompt()
