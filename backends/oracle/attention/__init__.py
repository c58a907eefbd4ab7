"""Attention with as many key heads as query heads, and the ops that prepare its inputs."""
