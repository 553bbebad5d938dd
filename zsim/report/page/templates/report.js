function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

const library = document.createElement("script");
library.textContent = await unpacked("{{ library }}").text();
document.head.append(library);
const figures = await unpacked("{{ figures }}").json();
const dark = matchMedia("(prefers-color-scheme: dark)");
const touch = matchMedia("(pointer: coarse)");

// Draws a figure in the reader's colours, without the marks that its legend has switched off.
function draw(figure, themes) {
  const { data, layout } = structuredClone(dark.matches ? themes.dark : themes.light);
  const entries = figure.querySelectorAll(".legend button");
  for (const trace of data) trace.visible = entries[trace.meta]?.ariaPressed !== "false";
  const chart = figure.querySelector(".chart");
  if (chart.layout) layout.xaxis.range = chart.layout.xaxis.range;
  // Under a finger, a drag must scroll the page.
  layout.dragmode = touch.matches ? false : "zoom";
  const config = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };
  return Plotly.react(chart, data, layout, config);
}

function connect(figure, themes) {
  const chart = figure.querySelector(".chart");
  const [first, last] = chart.layout.xaxis.range;

  function show(left, right) {
    const width = Math.min(right - left, last - first);
    const start = Math.max(first, Math.min(left, last - width));
    Plotly.relayout(chart, { "xaxis.range": [start, start + width] });
  }

  for (const button of figure.querySelectorAll(".controls button")) {
    button.addEventListener("click", () => {
      const { zoom = 1, move = 0, from, to } = button.dataset;
      const [left, right] = chart.layout.xaxis.range;
      const middle = (left + right) / 2 + move * (right - left);
      const half = (right - left) / 2 / zoom;
      if (from) show(Number(from), Number(to));
      else if ("reset" in button.dataset) show(first, last);
      else show(middle - half, middle + half);
    });
  }
  chart.on("plotly_doubleclick", () => show(first, last));
  for (const entry of figure.querySelectorAll(".legend button")) {
    entry.addEventListener("click", () => {
      entry.ariaPressed = String(entry.ariaPressed === "false");
      draw(figure, themes);
    });
  }
  for (const preference of [dark, touch]) {
    preference.addEventListener("change", () => draw(figure, themes));
  }
}

for (const [index, figure] of document.querySelectorAll("figure").entries()) {
  await draw(figure, figures[index]);
  connect(figure, figures[index]);
}
document.body.dataset.drawn = "true";
