"""`Fit`, and the thin public functions that return one."""
