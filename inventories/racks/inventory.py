"""Two racks of a dual-stack cluster, each with a router of its own. group_data/ has the settings.

Each node carries its rack as a label: `kubectl label node NAME topology.kubernetes.io/zone=rack-a`.
"""

rack_a = ["192.0.2.11", "192.0.2.12"]
rack_b = ["192.0.2.13"]
