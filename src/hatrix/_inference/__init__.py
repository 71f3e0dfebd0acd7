"""An `Estimate`, and the statistics that follow from one.

A statistic is a function of one tile: each array has one leading model axis, of length 1 where the
models share it.
"""
