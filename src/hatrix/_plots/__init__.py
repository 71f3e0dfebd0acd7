"""Plots of fitted models. `hatrix.plot` lists them."""
