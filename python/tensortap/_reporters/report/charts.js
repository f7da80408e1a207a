// Helpers for all parts of the page. Text from the run must enter the page only through `element`,
// `textContent` or `plotlyText`, so that it is never read as HTML.

const report = JSON.parse(document.getElementById("contents").textContent);
const tensorNamed = new Map(report.tensors.map((tensor) => [tensor.name, tensor]));
const BAD = "#d92d20";
const COLORS = ["#1f5fbf", "#e08a00", "#1a8a4c", "#8250df", "#0e9aa7", "#8a5a44", "#5f6b7a"];

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const note = (...children) => element("p", { className: "note" }, ...children);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Shortens and escapes a label, which Plotly would otherwise read as markup or as a template.
function plotlyText(text, longest) {
  const letters = [...text];
  const short = letters.length > longest ? `…${letters.slice(1 - longest).join("")}` : text;
  return short.replace(/[&<>%$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
}

function numbers(text) {
  return text.split(",").map((word) => Number(word.replace("inf", "Infinity")));
}

function brief(number) {
  const size = Math.abs(number);
  const plain = size === 0 || (size >= 1e-3 && size < 1e5);
  return plain ? String(Number(number.toPrecision(3))) : number.toExponential(2);
}

async function unpacked(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

function clear(parent) {
  for (const chart of parent.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
  parent.replaceChildren();
}

function plot(parent, traces, layout) {
  const axis = { gridcolor: "#edf0f4", zeroline: false, automargin: true, exponentformat: "e" };
  const whole = {
    font: { family: "system-ui, sans-serif", size: 11, color: "#3b4656" },
    margin: { l: 52, r: 8, t: 6, b: 24 },
    showlegend: false,
    ...layout,
    xaxis: { ...axis, exponentformat: "none", ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
  parent.style.height = `${layout.height}px`;
  return Plotly.react(parent, traces, whole, { displayModeBar: false, responsive: true });
}

function line(name, curve, index) {
  return {
    name: plotlyText(name, 40),
    x: curve.steps,
    y: numbers(curve.values),
    mode: curve.steps.length > 50 ? "lines" : "lines+markers",
    line: { width: 1.5, color: COLORS[index % COLORS.length] },
    marker: { size: 4 },
    hovertemplate: "%{y:.6~g}",
  };
}

// Whether a log scale shows these lines better, and hides none of their points.
function suitsLog(lines) {
  const values = lines.flatMap((trace) => trace.y).filter(Number.isFinite);
  const least = Math.min(...values);
  return least > 0 && Math.max(...values) > 1000 * least;
}

function incidentLine({ step }, index) {
  const place = { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1 };
  const look = { color: BAD, width: 1.5, dash: "dot" };
  return { ...place, line: look, name: "incident", showlegend: index === 0 };
}

// Draws lines over steps. A NaN cannot be plotted, so its steps are marked along the top.
function plotLines(parent, lines, nonfinite, { height, log, axisTitle, incidents = [] }) {
  const marks = {
    name: "NaN or Inf",
    x: nonfinite,
    y: nonfinite.map(() => 0.97),
    yaxis: "y2",
    mode: "markers",
    marker: { color: BAD, symbol: "x-thin", size: 6, line: { width: 1.5, color: BAD } },
    hovertemplate: "NaN or Inf<extra></extra>",
  };
  const steps = lines.flatMap((trace) => trace.x);
  const isShort = Math.max(...steps) - Math.min(...steps) < 6;
  return plot(parent, nonfinite.length ? [...lines, marks] : lines, {
    height,
    shapes: incidents.map(incidentLine),
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { title: { text: axisTitle, standoff: 4 }, ...(isShort && { dtick: 1 }) },
    yaxis: log ? { type: "log", minorloglabels: "complete", nticks: 6 } : { type: "linear" },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  });
}
