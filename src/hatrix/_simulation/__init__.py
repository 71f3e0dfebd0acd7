"""Simulation studies, power and resampling."""
