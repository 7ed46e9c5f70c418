"""Every plot returns its Matplotlib figure, for further editing or ``savefig``."""

from nlme_pymc.report.frem_plots import frem_correlation, frem_effects, frem_variability
from nlme_pymc.report.search_plots import search_tests, search_tree

__all__ = ["frem_correlation", "frem_effects", "frem_variability", "search_tests", "search_tree"]
