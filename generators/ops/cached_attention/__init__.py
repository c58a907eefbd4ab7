"""Attention over a cache of keys and values, which groups of query heads share."""
