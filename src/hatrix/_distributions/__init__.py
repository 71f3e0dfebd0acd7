"""Tail probabilities and critical values, as elementwise JAX functions.

Arguments broadcast, and the result has the float dtype of the first. Degrees of freedom may be
fractional or infinite. An argument that is NaN or outside its domain gives NaN for that element
and adds nothing to any gradient.
"""

from .fisher import chi2_log_pvalue, chi2_pvalue, f_critical, f_log_pvalue, f_pvalue
from .noncentral import noncentral_f_sf
from .student import t_critical, t_log_pvalue, t_pvalue
from .tukey import tukey_critical, tukey_pvalue

__all__ = [
    "chi2_log_pvalue",
    "chi2_pvalue",
    "f_critical",
    "f_log_pvalue",
    "f_pvalue",
    "noncentral_f_sf",
    "t_critical",
    "t_log_pvalue",
    "t_pvalue",
    "tukey_critical",
    "tukey_pvalue",
]
