"""`Fit`, the functions that make one, and the geometry and likelihood of the linear model."""
