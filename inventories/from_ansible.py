"""An Ansible inventory as it is, here one for kubespray. It needs the `ansible` extra."""

from pathlib import Path

from pyinfra_cilium.ansible import load_inventory

globals().update(load_inventory(Path(__file__).parent / "ansible" / "hosts.ini", cilium_profile="kubespray"))
