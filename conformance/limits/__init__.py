"""Keeps what a runtime cannot do, its limits, apart from what it does wrong.

A limit is a feature that is missing in every op (a lack), an error whose wording states a limit, or arithmetic in 16
bits (a trade). Wording can mislead, and a regression can read like a limit, so a run fails until the user has accepted
the limit. A clean refusal needs no acceptance.
"""
