"""The statistics of a solved model, as functions of one tile.

Every array has one leading model axis, of length 1 where the models share it.
"""
