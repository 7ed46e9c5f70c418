"""Every plot returns its Matplotlib figure, for further editing or ``savefig``."""

from nlme_pymc.report.search_plots import search_tests, search_tree

__all__ = ["search_tests", "search_tree"]
