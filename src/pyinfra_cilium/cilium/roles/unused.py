"""Variables of the Ansible roles that can have no effect, and what to do in their place."""

_GONE = "Cilium no longer has this option"
_ETCD = "etcd's certificates come from the Secret cilium-etcd-secrets"

UNUSED = {
    "cilium_cert_dir": _ETCD,
    "cilium_certgen_args": "the chart runs certgen; see the Helm values under hubble.tls.auto",
    "cilium_chart_checksum": "charts are verified against pinned digests; see cilium_chart_checksums",
    "cilium_clusterrole_rules_operator_extra_vars": "put a role and its binding into cilium_manifests",
    "cilium_disable_cnp_status_updates": _GONE,
    "cilium_enable_hubble_metrics": "a filled cilium_hubble_metrics turns metrics on",
    "cilium_enable_legacy_services": _GONE,
    "cilium_enable_remote_node_identity": _GONE,
    "cilium_hubble_install": "cilium_enable_hubble installs the relay, and cilium_enable_hubble_ui the UI",
    "cilium_hubble_tls_generate": "the chart makes Hubble's certificates by default",
    "cilium_ip_masq_resync_interval": "the agent watches its masquerade settings",
    "cilium_ipsec_node_encryption": "see cilium_encryption_node_encryption, which needs WireGuard",
    "cilium_operator_api_serve_addr": "the chart fixes this address, and its probes rely on it",
    "cilium_tofqdns_enable_poller": _GONE,
    "cilium_wireguard_userspace_fallback": "WireGuard needs the kernel's module",
    "upgrade_post_cilium_wait_timeout": "cilium_timeout limits every wait",
}
