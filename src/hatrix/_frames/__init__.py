"""Formulas and data frames: names on the way in and labels on the way out."""
