"""A kubeadm cluster. The pod range and the API's address are read from the cluster."""

_settings = {
    "ssh_user": "ubuntu",
    "_sudo": True,
    "cilium_version": "1.20.6",
    "cilium_encryption_enabled": True,
    "cilium_encryption_type": "wireguard",
    "cilium_enable_hubble": True,
    "cilium_enable_prometheus": True,
}

control_plane = (["cp1.example.com", "cp2.example.com", "cp3.example.com"], _settings)
workers = (["worker1.example.com", "worker2.example.com"], _settings)
