// Helpers for all parts of the page. Text from the run must enter the page only through `element`,
// `textContent` or `plotlyText`, so that it is never read as HTML.

// Okabe and Ito's colours, which people with any common colour blindness can tell apart.
const COLORS = ["#2b8cd6", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a929e"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
// The charts of the main column have equal margins, so that their step axes line up.
const SHARED_MARGIN = { l: 214, r: 64, t: 6, b: 24, autoexpand: false };

const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const note = (...children) => element("p", { className: "note" }, ...children);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Shortens a name. It keeps the end and the first number, which tell a model's layers apart.
function shortened(text, longest) {
  const letters = [...text];
  if (letters.length <= longest) return text;
  const number = /(?:^|\.)(\d+\.)/.exec(text);
  if (!number) return `…${letters.slice(1 - longest).join("")}`;
  const rest = [...text.slice(number.index + number[0].length)];
  const room = longest - number[1].length - 2;
  return `${number.index ? "…" : ""}${number[1]}${rest.length > room ? "…" : ""}${rest.slice(-room).join("")}`;
}

// Shortens and escapes a label, which Plotly would otherwise read as markup or as a template.
function plotlyText(text, longest) {
  return shortened(text, longest).replace(/[&<>%$]/g, (letter) => `&#${letter.charCodeAt(0)};`);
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
  parent.keys = null;
}

// Gives `parent` one child for each key. It keeps the children if the keys are those of the last
// call, so that a live update neither flickers nor takes the focus.
function childrenFor(parent, keys, make) {
  if (parent.keys !== JSON.stringify(keys)) {
    clear(parent);
    parent.append(...keys.map(make));
    parent.keys = JSON.stringify(keys);
  }
  return [...parent.children];
}

// `handlers` are for Plotly's events, such as `click`. They replace those of an earlier call.
async function plot(parent, traces, layout, handlers = {}) {
  const axis = { gridcolor: themed("grid"), zeroline: false, exponentformat: "e" };
  axis.automargin = layout.margin?.autoexpand !== false;
  const whole = {
    font: { family: "system-ui, sans-serif", size: 11, color: themed("soft") },
    paper_bgcolor: themed("card"),
    plot_bgcolor: themed("card"),
    margin: { l: 52, r: 8, t: 6, b: 24 },
    showlegend: false,
    ...layout,
    xaxis: { ...axis, exponentformat: "none", ...layout.xaxis },
    yaxis: { ...axis, fixedrange: true, ...layout.yaxis },
  };
  parent.style.height = `${layout.height}px`;
  await Plotly.react(parent, traces, whole, { displayModeBar: false, responsive: true, doubleClick: false, showTips: false });
  for (const event of ["click", "hover", "unhover", "relayout", "doubleclick"]) {
    parent.removeAllListeners(`plotly_${event}`);
    if (handlers[event]) parent.on(`plotly_${event}`, handlers[event]);
  }
}

// Draws a chart over steps. All those of the mode in view share one range, and zoom together.
function plotBySteps(parent, mode, traces, layout, handlers = {}) {
  const isShared = mode === view.mode;
  const range = isShared ? shownSteps() : undefined;
  const xaxis = { range, fixedrange: !isShared, ...(range && range[1] - range[0] < 7 && { dtick: 1 }) };
  const relayout = (change) => "xaxis.range[0]" in change &&
    update({ first: Math.ceil(change["xaxis.range[0]"]), last: Math.floor(change["xaxis.range[1]"]) });
  const doubleclick = () => update({ first: null, last: null });
  const shapes = [...incidentLines(mode), ...(layout.shapes ?? [])];
  return plot(parent, traces, { ...layout, shapes, xaxis: { ...xaxis, ...layout.xaxis } }, { relayout, doubleclick, ...handlers });
}

function incidentLines(mode) {
  const incidents = shownRun().findings.flat().filter((one) => one.is_incident && one.mode === mode);
  const line = { color: themed("bad"), width: 1.5, dash: "dot" };
  return incidents.map(({ step }) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line }));
}

function line(name, curve, color, dash = 0) {
  return {
    name: plotlyText(name, 40),
    x: curve.steps,
    y: numbers(curve.values),
    mode: curve.steps.length > 50 ? "lines" : "lines+markers",
    line: { width: 1.5, color: COLORS[color % COLORS.length], dash: DASHES[dash % DASHES.length] },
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

// Draws lines over steps. A NaN cannot be plotted, so its steps are marked along the top.
function plotLines(parent, mode, lines, nonfinite, { log, ...layout }) {
  const color = themed("bad");
  const marks = {
    name: "NaN or Inf",
    x: nonfinite,
    y: nonfinite.map(() => 0.95),
    yaxis: "y2",
    mode: "markers",
    marker: { color, symbol: "x-thin", size: 6, line: { width: 1.5, color } },
    hovertemplate: "NaN or Inf<extra></extra>",
  };
  return plotBySteps(parent, mode, nonfinite.length ? [...lines, marks] : lines, {
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    yaxis: log ? { type: "log", minorloglabels: "complete", nticks: 4 } : { type: "linear", nticks: 5 },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    ...layout,
  });
}

function showTip(text, { clientX, clientY }) {
  const tip = Object.assign(byId("tip"), { textContent: text, hidden: false });
  tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clientY + 14}px`;
}

const hideTip = () => (byId("tip").hidden = true);
