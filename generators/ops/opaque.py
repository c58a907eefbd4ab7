"""Ops that have no defined result."""

from generators.ops import EXEMPT

EXEMPT.add("EPContext", "it runs a graph that an execution provider has compiled to a private format")
EXEMPT.add("Snpe", "it runs a model in Qualcomm's DLC format")
