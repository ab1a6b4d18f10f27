"""BEHRT: the network, and its training."""
