"""What kubespray's and k3s-ansible's roles mean by their variables."""
