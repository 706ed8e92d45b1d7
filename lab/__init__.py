"""A throwaway cluster and SSH hosts on loopback. See README.md in this folder."""
