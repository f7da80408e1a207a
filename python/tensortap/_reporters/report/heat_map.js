// Draws the heat maps. `HeatMap` in _charts.py explains what the cells hold.

const ALL_ZERO = "#b4bac4";
const SPIKE = "#ff9f1a";
const SIZE_COLORS = [[0, "#eef3b4"], [0.3, "#93d5b8"], [0.6, "#2a95bf"], [1, "#14235f"]];
const ROW_PIXELS = 16;
const TALLEST_MAP = 560;

// Ignores the most extreme cells, which would leave all the others with the same color.
function colorRange(rows) {
  const sorted = Float32Array.from(rows.flat().filter(Number.isFinite)).sort();
  if (!sorted.length) return [-1, 1];
  const at = (share) => sorted[Math.round(share * (sorted.length - 1))];
  const [low, high] = [at(0.02), at(0.98)];
  const slack = Math.max(0, 1 - (high - low)) / 2;
  return [low - slack, high + slack];
}

function colorBar([low, high], title) {
  const stride = high - low < 2.5 ? 0.5 : Math.ceil((high - low) / 4);
  const tickvals = [];
  for (let at = Math.ceil(low / stride) * stride; at <= high; at += stride) tickvals.push(at);
  const label = (at) => (at < -3 || at > 4 ? (10 ** at).toExponential(0) : +(10 ** at).toPrecision(1));
  return {
    title: { text: title, font: { size: 11 } },
    tickvals,
    ticktext: tickvals.map((at) => String(label(at))),
    thickness: 10,
    outlinewidth: 0,
    ypad: 0,
  };
}

function ticks(count, most, label) {
  const stride = Math.ceil(count / most);
  const tickvals = Array.from({ length: Math.ceil(count / stride) }, (_, i) => i * stride);
  return { tickvals, ticktext: tickvals.map(label), showgrid: false, ticks: "outside", ticklen: 3 };
}

function describeCell(map, row, column, cell) {
  const [first, last] = [map.firsts[column], map.lasts[column]];
  let what = `${map.measures[row]} ${first === last ? "" : "up to "}${brief(10 ** cell)}`;
  if (!Number.isFinite(cell)) what = cell > 0 ? "NaN or Inf" : cell < 0 ? "all zero" : "not saved";
  const when = first === last ? `step ${first}` : `steps ${first} to ${last}`;
  return `${report.tensors[map.tensors[row]].label}\n${when}: ${what}`;
}

// A single cell is hard to see when the rows are thin. So a dot marks each row's first NaN or Inf,
// or else its peak, if that is at least 100 times its median.
function faultDots(rows) {
  const dots = rows.flatMap((row, y) => {
    if (row.includes(Infinity)) return [{ x: row.indexOf(Infinity), y, color: BAD }];
    const sorted = Float64Array.from(row.filter(Number.isFinite)).sort();
    const [median, peak] = [sorted[sorted.length >> 1], sorted.at(-1)];
    return peak >= median + 2 ? [{ x: row.indexOf(peak), y, color: SPIKE }] : [];
  });
  const all = (key) => dots.map((dot) => dot[key]);
  const marker = { color: all("color"), size: 9 };
  return { x: all("x"), y: all("y"), mode: "markers", marker, hoverinfo: "none" };
}

function showTip(text, { clientX, clientY }) {
  const tip = Object.assign(byId("tip"), { textContent: text, hidden: false });
  tip.style.left = `${Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${clientY + 14}px`;
}

function heatMapKey(map, special) {
  const merged = map.firsts.some((first, i) => first !== map.lasts[i]);
  const columns = `saved ${map.mode} steps${merged ? " (the largest of several)" : ""}`;
  const key = note(`Layers in execution order, by ${columns}. Click a cell.`);
  for (const { color, name } of special) {
    key.append(element("span", { className: "swatch", style: `background: ${color}` }), name);
  }
  return key;
}

// `cells` holds all rows of the map, and `shown` the indices of the rows to draw.
async function drawHeatMap(parent, map, cells, shown, onClick) {
  const rows = shown.map((row) => cells[row]);
  const isCrowded = rows.length * ROW_PIXELS > TALLEST_MAP;
  const layer = (z) => ({
    type: "heatmap",
    z: rows.map((row) => row.map(z)),
    hoverinfo: "none",
    hoverongaps: true,
    ygap: isCrowded ? 0 : 1,
  });
  const special = [
    { value: Infinity, color: BAD, name: "NaN or Inf" },
    { value: -Infinity, color: ALL_ZERO, name: "all zero" },
  ].filter(({ value }) => rows.some((row) => row.includes(value)));
  const range = colorRange(rows);
  const traces = [
    {
      ...layer((cell) => (Number.isFinite(cell) ? cell : null)),
      zmin: range[0],
      zmax: range[1],
      colorscale: SIZE_COLORS,
      colorbar: colorBar(range, new Set(map.measures).size > 1 ? "size" : map.measures[0]),
    },
    ...special.map(({ value, color }) => ({
      ...layer((cell) => (cell === value ? 1 : null)),
      colorscale: [[0, color], [1, color]],
      showscale: false,
      hoverinfo: "skip",
    })),
  ];

  const chart = element("div", { className: "heat-map" });
  const key = [...special];
  if (rows.some((row) => row.includes(NaN))) key.push({ color: "#fff", name: "not saved" });
  if (isCrowded) traces.push(faultDots(rows));
  if (isCrowded && traces.at(-1).marker.color.includes(SPIKE)) key.push({ color: SPIKE, name: "spike" });
  parent.append(chart, heatMapKey(map, key));
  // Each row is at least one pixel high.
  const height = Math.max(Math.min(rows.length * ROW_PIXELS, TALLEST_MAP), rows.length, 80);
  const tensorAt = (y) => report.tensors[map.tensors[shown[y]]];
  const rowTicks = (most) => ticks(rows.length, most, (y) => plotlyText(tensorAt(y).row, 32));
  const columns = map.firsts.length;
  await plot(chart, traces, {
    height: height + 34,
    xaxis: { ...ticks(columns, 9, (x) => String(map.firsts[x])), range: [-0.5, columns - 0.5] },
    yaxis: { ...rowTicks(height / 14), range: [rows.length - 0.5, -0.5] },
  });
  chart.on("plotly_click", ({ points: [{ x, y }] }) => onClick(tensorAt(y), map.firsts[x]));
  chart.on("plotly_hover", ({ points: [{ x, y }], event }) =>
    showTip(describeCell(map, shown[y], x, rows[y][x]), event));
  chart.on("plotly_unhover", () => (byId("tip").hidden = true));
}
