"""`opconform audit`: judges each contrib node of a real model alone, on its real weights and activations."""
