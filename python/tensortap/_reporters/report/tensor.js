// One tensor's curves and histograms.

// Reductions of one scale share a chart. Each goes to the first that takes it.
const CURVE_CHARTS = [
  ["Values", /^(value|min|max|mean|median|quantile.*)$/],
  ["Counts of elements", /^(abs_)?(isnan|isinf|zeros)$/],
  ["Share of dead units", /dead_units$/],
  ["Size", /./],
];
const CHART_ORDER = [0, 3, 1, 2];

function drawCurves(parent, details, mode, chartIndex) {
  const [title] = CURVE_CHARTS[chartIndex];
  const isCount = title.startsWith("Counts");
  const lines = Object.entries(details.curves)
    .filter(([name]) => CURVE_CHARTS.findIndex(([, takes]) => takes.test(name)) === chartIndex)
    .map(([name, curve], index) => line(name, curve, index))
    .filter((trace) => !isCount || trace.y.some((count) => count > 0));
  if (!lines.length) return null;
  const chart = element("div", { className: "curves" });
  parent.append(element("h4", {}, `${title} by ${mode} step`), chart);
  const log = title === "Size" ? lines.every((trace) => !trace.y.some((y) => y <= 0)) : suitsLog(lines);
  return plotLines(chart, lines, isCount ? [] : details.nonfinite, { height: 150, log });
}

function drawHistogram(chart, { edges: text, counts }) {
  const edges = numbers(text);
  const widths = counts.map((_, i) => edges[i + 1] - edges[i]);
  // An outer bin that reaches out to an outlier is drawn short, or the bulk would be a line.
  const usual = [...widths].sort((a, b) => a - b)[Math.floor((widths.length - 1) / 2)];
  const isCut = (i) => widths[i] > 4 * usual && (i === 0 || i === counts.length - 1);
  const drawn = widths.map((width, i) => (isCut(i) ? 2 * usual : width));
  const bars = {
    type: "bar",
    x: drawn.map((width, i) => (i === 0 ? edges[1] - width / 2 : edges[i] + width / 2)),
    y: counts,
    width: drawn,
    marker: { color: counts.map((_, i) => COLORS[isCut(i) ? 1 : 0]) },
    hovertext: counts.map((count, i) => `${edges[i]} to ${edges[i + 1]}: ${count}`),
    hoverinfo: "text",
  };
  const lopsided = Math.max(...counts) > 0.3 * counts.reduce((a, b) => a + b) && counts.length > 9;
  return plot(chart, [bars], {
    height: 130,
    hovermode: "x",
    xaxis: { exponentformat: "e" },
    yaxis: lopsided ? { type: "log", dtick: 1 } : { type: "linear" },
  });
}

function drawHistograms(parent, histograms, step) {
  if (!histograms.length) return null;
  const title = element("h4", {});
  const chart = element("div", { className: "histogram" });
  const slider = element("input", { type: "range", max: histograms.length - 1 });
  slider.ariaLabel = "The histogram's step";
  slider.hidden = histograms.length === 1;
  slider.value = Math.max(0, histograms.findLastIndex((histogram) => histogram.step <= step));
  slider.oninput = () => {
    title.textContent = `Histogram at step ${histograms[slider.value].step}`;
    return drawHistogram(chart, histograms[slider.value]);
  };
  parent.append(title, chart, slider);
  return slider.oninput();
}

// Falls back on a worker and a mode that have the tensor.
function drawTensor(parent, tensor, all, view, step) {
  clear(parent);
  parent.append(element("h3", {}, tensor.label));
  const worker = view.worker in all ? view.worker : Object.keys(all)[0];
  if (!worker) return parent.append(note("None of the workers in this report saved it."));
  const mode = view.mode in all[worker] ? view.mode : Object.keys(all[worker])[0];
  const details = all[worker][mode];
  const facts = [
    tensor.layer_class ? `${tensor.kind} of ${tensor.layer_class}` : `saved ${tensor.kind}`,
    details.shape ? `${details.dtype} [${details.shape.join(", ")}]` : details.dtype,
    counted(details.saved, `saved ${mode} step`) + (details.thinned ? ", thinned to the extremes" : ""),
    ...(report.all_workers > 1 ? [worker] : []),
  ];
  parent.append(note(facts.join(" · ")));
  if (!Object.keys(details.curves).length && !details.histograms.length) {
    return parent.append(note("Only its shape was saved."));
  }
  const [first, ...others] = CHART_ORDER;
  return Promise.all([
    drawCurves(parent, details, mode, first),
    drawHistograms(parent, details.histograms, step),
    ...others.map((index) => drawCurves(parent, details, mode, index)),
  ]);
}
