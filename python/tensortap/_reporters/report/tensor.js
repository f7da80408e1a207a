// Draws one tensor's curves and histograms.

// Reductions of a similar scale share a chart. Each goes to the first chart whose pattern matches.
const VALUES = { title: "Values", pattern: /^(value|min|max|mean|median|quantile.*)$/ };
const COUNTS = { title: "Counts of elements", pattern: /^(abs_)?(isnan|isinf|zeros)$/ };
const DEAD_UNITS = { title: "Share of dead units", pattern: /dead_units$/ };
const SIZE = { title: "Size", pattern: /./ };
const chartOf = (name) => [VALUES, COUNTS, DEAD_UNITS, SIZE].find(({ pattern }) => pattern.test(name));

function drawCurves(parent, details, mode, kind) {
  const isCount = kind === COUNTS;
  const lines = Object.entries(details.curves)
    .filter(([name]) => chartOf(name) === kind)
    .map(([name, curve], index) => line(name, curve, index))
    .filter((trace) => !isCount || trace.y.some((count) => count > 0));
  if (!lines.length) return null;
  const chart = element("div", { className: "curves" });
  parent.append(element("h4", {}, `${kind.title} by ${mode} step`), chart);
  const log = kind === SIZE ? lines.every((trace) => !trace.y.some((y) => y <= 0)) : suitsLog(lines);
  return plotLines(chart, lines, isCount ? [] : details.nonfinite, { height: 150, log });
}

function drawHistogram(chart, { edges: text, counts }) {
  const edges = numbers(text);
  const widths = counts.map((_, i) => edges[i + 1] - edges[i]);
  // An outer bin that extends to an outlier is drawn narrower, so that the other bins stay visible.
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

// If the chosen worker or mode lacks the tensor, shows the first one that has it.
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
  return Promise.all([
    drawCurves(parent, details, mode, VALUES),
    drawHistograms(parent, details.histograms, step),
    ...[SIZE, COUNTS, DEAD_UNITS].map((kind) => drawCurves(parent, details, mode, kind)),
  ]);
}
