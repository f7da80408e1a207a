// Draws one tensor's curves and histograms.

// Reductions of a similar scale share a chart. Each goes to the first chart whose pattern matches.
const VALUES = { title: "Values", pattern: /^(value|min|max|mean|median|quantile.*)$/ };
const COUNTS = { title: "Counts of elements", pattern: /^(abs_)?(isnan|isinf|zeros)$/ };
const DEAD_UNITS = { title: "Share of dead units", pattern: /dead_units$/ };
const OUTLIERS = { title: "Kurtosis", pattern: /kurtosis$/ };
const SIZE = { title: "Size", pattern: /./ };
const chartOf = (name) => [VALUES, COUNTS, DEAD_UNITS, OUTLIERS, SIZE].find(({ pattern }) => pattern.test(name));

// `all` holds the details of each run that has the tensor. A colour is a reduction, and a dash a run.
function linesOf(all, kind) {
  const names = Object.keys(all[0].details.curves).filter((name) => chartOf(name) === kind);
  const lines = all.flatMap(({ run, details }, dash) => names.flatMap((name, color) => {
    if (!details.curves[name]) return [];
    return [{ ...line(dash ? `${name} of ${run.label}` : name, details.curves[name], color, dash), showlegend: !dash, connectgaps: kind !== VALUES }];
  }));
  return lines.filter((trace) => kind !== COUNTS || trace.y.some((count) => count > 0));
}

function drawCurves([title, chart], lines, kind, { mode, details }) {
  title.textContent = `${kind.title} by ${mode} step`;
  const log = kind === SIZE ? lines.every((trace) => !trace.y.some((y) => y <= 0)) : suitsLog(lines);
  return plotLines(chart, mode, lines, kind === COUNTS ? [] : details.nonfinite, { height: 140, log });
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
  const annotations = [...counts.keys()].filter((i) => isCut(i) && counts[i] > 0).map((i) => ({
    text: `${counted(counts[i], "outlier")}<br>${i ? "up" : "down"} to ${brief(i ? edges.at(-1) : edges[0])}`,
    xref: "paper",
    x: i ? 1 : 0,
    yref: "paper",
    y: 1,
    align: i ? "right" : "left",
    showarrow: false,
    font: { color: themed("warning") },
  }));
  return plot(chart, [bars], {
    height: 130,
    annotations,
    hovermode: "x",
    xaxis: { exponentformat: "e", fixedrange: true },
    yaxis: lopsided ? { type: "log", dtick: 1 } : { type: "linear" },
  });
}

function drawHistograms([title, chart, slider], histograms) {
  slider.max = histograms.length - 1;
  slider.hidden = histograms.length === 1;
  slider.value = Math.max(0, histograms.findLastIndex((histogram) => histogram.step <= (view.step ?? Infinity)));
  slider.oninput = () => {
    title.textContent = `Histogram at step ${histograms[slider.value].step}`;
    return drawHistogram(chart, histograms[slider.value]);
  };
  slider.onchange = () => update({ step: histograms[slider.value].step });
  return slider.oninput();
}

// If the chosen worker or mode lacks the tensor, takes the first one that has it.
async function detailsIn(run, name) {
  const all = await loadDetails(run, name);
  const worker = Object.hasOwn(all, view.worker) ? view.worker : Object.keys(all)[0];
  const mode = worker && (view.mode in all[worker] ? view.mode : Object.keys(all[worker])[0]);
  return { run, worker, mode, details: worker && all[worker][mode] };
}

function factsOf(tensor, [{ run, worker, mode, details }, ...others]) {
  if (!details) return "None of the workers in this report saved it.";
  return [
    tensor.layer_class ? `${tensor.kind} of ${tensor.layer_class}` : `saved ${tensor.kind}`,
    details.shape ? `${details.dtype} [${details.shape.join(", ")}]` : details.dtype,
    counted(details.saved, `saved ${mode} step`) + (details.thinned ? ", thinned to the extremes" : ""),
    ...(run.all_workers > 1 ? [worker] : []),
    ...others.map((other, i) => `${["dashed", "dotted", "dash-dotted", "solid"][i % 4]}: ${other.run.label}`),
    ...(Object.keys(details.curves).length || details.histograms.length ? [] : ["only its shape was saved"]),
  ].join(" · ");
}

function makeTensorPart(key) {
  if (key === "h3" || key === "facts") return key === "h3" ? element("h3", {}) : note();
  const chart = element("div", { className: key === "histogram" ? key : "curves" });
  const slider = key === "histogram" ? [element("input", { type: "range", ariaLabel: "The histogram's step" })] : [];
  return element("div", {}, element("h4", {}), chart, ...slider);
}

async function drawTensor() {
  const { tensor } = view;
  if (!tensor) return clear(byId("tensor"));
  const [own, ...others] = await Promise.all(overlaidRuns().map((run, i) => detailsIn(run, i ? counterpart(run, tensor.name) : tensor.name)));
  const all = [own, ...others.filter((other) => other.details && other.mode === own.mode)];
  const charts = (own.details ? [VALUES, null, SIZE, COUNTS, DEAD_UNITS, OUTLIERS] : [])
    .map((kind) => ({ kind, data: kind ? linesOf(all, kind) : own.details.histograms }))
    .filter(({ data }) => data.length);
  const keys = charts.map(({ kind }) => kind?.title ?? "histogram");
  const [title, facts, ...parts] = childrenFor(byId("tensor"), ["h3", "facts", ...keys], makeTensorPart);
  title.textContent = tensor.label;
  facts.textContent = factsOf(tensor, all);
  return Promise.all(charts.map(({ kind, data }, i) =>
    (kind ? drawCurves([...parts[i].children], data, kind, own) : drawHistograms([...parts[i].children], data))));
}
