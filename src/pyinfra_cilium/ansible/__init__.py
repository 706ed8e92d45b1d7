"""Bring an Ansible inventory along unchanged."""

from pyinfra_cilium.ansible.inventory import load_inventory
from pyinfra_cilium.ansible.variables import load_vars

__all__ = ["load_inventory", "load_vars"]
