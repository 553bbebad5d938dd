"""Each chart, described once as data. `plots` draws it with matplotlib, and `page` with Plotly."""
