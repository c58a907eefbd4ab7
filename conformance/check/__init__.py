"""Gives one model its verdict and causes, from that model alone."""
