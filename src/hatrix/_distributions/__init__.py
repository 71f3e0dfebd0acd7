"""Tail probabilities and critical values, as elementwise functions for use in a tile.

Arguments broadcast. Degrees of freedom may be
fractional or infinite. An argument that is NaN or outside its domain gives NaN for that element
and adds nothing to any gradient.
"""

from .fisher import chi2_log_pvalue, chi2_pvalue, f_critical, f_log_pvalue, f_pvalue
from .noncentral import mean_over_chi, noncentral_f_sf, noncentral_t_sf
from .special import polygamma
from .student import t_critical, t_log_pvalue, t_pvalue
from .tukey import tukey_critical, tukey_pvalue

__all__ = [
    "chi2_log_pvalue",
    "chi2_pvalue",
    "f_critical",
    "f_log_pvalue",
    "f_pvalue",
    "mean_over_chi",
    "noncentral_f_sf",
    "noncentral_t_sf",
    "polygamma",
    "t_critical",
    "t_log_pvalue",
    "t_pvalue",
    "tukey_critical",
    "tukey_pvalue",
]
