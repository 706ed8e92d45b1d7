"""The id of every check, and of each step that `cilium_allow` must permit."""

_IDS = """
    calico-autodetection kube-proxy-recreated migrate-policy-drops
    address address-overlap adopt agent-option api api-endpoint api-route architecture bgp-address
    bgp-advertisement bgp-asn bgp-auth-secret bgp-no-node bgp-no-selector bgp-node-conflict
    bgp-nothing-advertised bgp-override bgp-peer-config bgp-timers bgp-unused bgp-upgrade bgp-v1-annotation
    bgp-v1-policy canary certificate chart cloud cluster-domain cluster-id cluster-name cni-exclusive
    cni-owner combination conflict context datapath-change dead-node downgrade drift duplicate-name
    duplicate-object encryption-off etcd extra-flags extra-keys feature-off field-version file
    foreign-object foreign-values forgotten-data gateway-bundle gateway-channel gateway-crds gateway-digest
    gateway-downgrade gateway-owner gateway-tlsroute gevent helm host host-port hubble-metric
    identity-change ignored-value image-version images in-use interruption invalid-field invalid-object
    inventory ipam-change ipsec-foreign-key ipsec-key ipsec-key-length ipsec-key-unused ipsec-rotation
    istio-address istio-archive istio-crds istio-downgrade istio-foreign-values istio-kubernetes
    istio-mode-change istio-needs istio-platform k3s-absent k3s-address k3s-cgroup k3s-cloud-setup
    k3s-component k3s-datastore k3s-downgrade k3s-drop-in k3s-etcd-upgrade k3s-fixed k3s-foreign-options
    k3s-founding k3s-host k3s-kubeconfig k3s-node-name k3s-quorum k3s-range k3s-role k3s-selinux
    k3s-several-clusters k3s-stale-node k3s-takeover k3s-token k3s-unit k3s-unverified k3s-upgrade-path
    k3s-vip kernel kube-proxy kubespray l2-idle l2-no-node l2-policy lock-out locked managed-elsewhere mesh
    migrate migrate-bgp migrate-pods migrate-policies migrate-untested migration min-version
    misplaced-values missing-crd misspelt-setting module mtu native-cidr needs-replacement newer-format
    no-agent no-cluster no-effect node-address not-cleaned not-installed old-setting on-delete
    operator-replicas other-cni overruled-setting partial-uninstall pending-release placeholder pod-range
    pod-range-change pool-address pool-in-lan pool-in-use pool-overlap privileged-port protection reboot
    removed-setting removed-value restart-pods roll-out routing-change saved-plan setting several-clusters
    single-api-server stage stored-version takeover takeover-change traffic unconfirmed-host uninstall
    unknown-field unknown-setting unknown-value unmanaged-pods untested unused-setting upgrade-note
    upgrade-path value-choice value-type variable
    derived-value device direct-routes
    default-version journal known-defect newer-patch rollback-size unverified
"""
CHECK_IDS = frozenset(_IDS.split())
_PROBES = """
    new-pod pod-to-pod pod-to-pod-ipv6 full-size-packet large-udp service dns api agent-health bgp
    loadbalancer url running-pod ready-pods kubelets
"""
PROBE_ALLOW_IDS = tuple(f"traffic:{name}" for name in _PROBES.split())
