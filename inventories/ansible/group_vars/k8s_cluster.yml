kube_network_plugin: cilium
kube_owner: root
service_block: 198.51.100.0/24

cilium_version: "1.20.6"
cilium_kube_proxy_replacement: true
cilium_loadbalancer_ip_pools:
  - name: services
    cidrs: ["{{ service_block }}"]
cilium_l2_announcement_policies:
  - name: lan
    spec:
      loadBalancerIPs: true
