"""Each chart, described once as data. `images` draws it with matplotlib, `page` with Plotly."""
