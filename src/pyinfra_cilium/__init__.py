"""Install, upgrade and configure Cilium with pyinfra."""
