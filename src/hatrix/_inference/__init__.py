"""Analyses that build on fits: ANOVA, model comparison, diagnostics and many tests at once."""
