"""Charts on a caller's Axes."""

from typing import TYPE_CHECKING

from zsim.io.errors import ScenarioError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

    from zsim.report.charts.chart import Chart


def plot_curves(
    runs: "pd.DataFrame", y: str, x: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw the column `y` of `compare`'s table against the varied numeric key `x`.

    Each of the other varied values gets a line. `x` defaults to the key with the most values.
    """
    import pandas as pd

    from zsim.report.charts.curves import curve_chart

    if not isinstance(runs, pd.DataFrame):
        raise ScenarioError(f"expected the table that zsim.compare returns, not {runs!r:.60}")
    rows = [{str(name): cell for name, cell in row.items()} for row in runs.to_dict("records")]
    return drawn(curve_chart(rows, y, x), ax)


def drawn(chart: "Chart", ax: "Axes | None") -> "Axes":
    """Draw one chart. New Axes come from pyplot, so that notebooks and `plt.show()` work."""
    from zsim.report.images import draw, size_of

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=size_of(chart), layout="constrained").add_subplot()
    return draw(chart, ax)
