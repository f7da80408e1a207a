// Draws the heat maps. `HeatMap` in _heat_map.py explains what the cells hold.

// Both scales work with any common colour blindness. The first is viridis.
const SIZE_COLORS = [[0, "#440154"], [0.25, "#3b528b"], [0.5, "#21918c"], [0.75, "#5ec962"], [1, "#fde725"]];
const changeColors = () => [[0, "#2b7bd6"], [0.5, themed("usual")], [1, "#e69f00"]];
const ROW_PIXELS = 14;
const MOST_ROWS = 40;
const LONGEST_LABEL = 32;

const finiteInOrder = (cells) => Float64Array.from(cells.filter(Number.isFinite)).sort();
const medianOf = (cells) => finiteInOrder(cells).find((_, i, all) => i === all.length >> 1) ?? 0;
const rowLabel = (row) => row.label ?? `${row.tensor.layer} ${row.tensor.part}`.trim();
const ownerOf = (row, column) => row.owners?.[column] ?? row;

// Ignores the most extreme cells, which would leave all the others with the same colour.
function colorScale(rows, measure) {
  const sorted = finiteInOrder(rows.flatMap((row) => row.shown));
  const at = (share) => sorted[Math.round(share * (sorted.length - 1))] ?? 0;
  if (view.color === "change") {
    const reach = Math.min(Math.max(0.5, -at(0.002), at(0.998)), 3);
    return { zmin: -reach, zmax: reach, colorscale: changeColors(), colorbar: colorBar([-reach, reach], "× median") };
  }
  const slack = Math.max(0, 1 - (at(0.98) - at(0.02))) / 2;
  const range = [at(0.02) - slack, at(0.98) + slack];
  return { zmin: range[0], zmax: range[1], colorscale: SIZE_COLORS, colorbar: colorBar(range, measure) };
}

function colorBar([low, high], title) {
  const stride = high - low < 2.5 ? 0.5 : Math.ceil((high - low) / 4);
  const tickvals = [];
  for (let at = Math.ceil(low / stride) * stride; at <= high; at += stride) tickvals.push(at);
  const label = (at) => (at < -3 || at > 4 ? (10 ** at).toExponential(0) : +(10 ** at).toPrecision(1));
  return {
    title: { text: title, font: { size: 10 } },
    tickvals,
    ticktext: tickvals.map((at) => String(label(at))),
    thickness: 10,
    outlinewidth: 0,
    ypad: 0,
    x: 1,
    y: 1,
    yanchor: "top",
    lenmode: "pixels",
    len: 110,
  };
}

function ticks(count, stride, label) {
  const tickvals = Array.from({ length: Math.ceil(count / stride) }, (_, i) => i * stride);
  return { tickvals, ticktext: tickvals.map(label), tickangle: 0, tickfont: { size: 10.5 }, showgrid: false, ticks: "outside", ticklen: 3 };
}

function stepsOf(map, column) {
  const [first, last] = [map.firsts[column], map.lasts[column]];
  return first === last ? `step ${first}` : `steps ${first} to ${last}`;
}

// The column of the step in view, or else the last one.
function columnInView(map) {
  const step = view.step ?? view.last ?? Infinity;
  return Math.max(map.firsts.findLastIndex((first) => first <= step), 0);
}

function describeCell(map, row, column) {
  const cell = row.cells[column];
  let what = `${row.measure} ${map.firsts[column] === map.lasts[column] ? "" : "up to "}${brief(10 ** cell)}`;
  what += `, ${brief(10 ** (cell - medianOf(row.cells)))} × its median`;
  if (!Number.isFinite(cell)) what = cell > 0 ? "NaN or Inf" : cell < 0 ? "all zero" : "not saved";
  return `${row.tensor.label}\n${stepsOf(map, column)}: ${what}`;
}

const specialCells = () => [
  { value: Infinity, color: themed("bad"), name: "NaN or Inf" },
  { value: -Infinity, color: themed("zero"), name: "all zero" },
];

function cellTraces(cells, scale, more) {
  const layer = (z) => ({ type: "heatmap", z: cells.map((row) => row.map(z)), hoverinfo: "none", hoverongaps: true, ...more });
  const special = specialCells().filter(({ value }) => cells.some((row) => row.includes(value)));
  return [
    { ...layer((cell) => (Number.isFinite(cell) ? cell : null)), ...scale },
    ...special.map(({ value, color }) => ({
      ...layer((cell) => (cell === value ? 1 : null)),
      colorscale: [[0, color], [1, color]],
      showscale: false,
      hoverinfo: "skip",
    })),
  ];
}

const holds = (row, name) => (row?.members ?? [row]).some((one) => one?.tensor.name === name);

// Frames the cells of the tensor in view.
function frameOf(row, [x0, x1], y) {
  const line = { color: themed("ink"), width: 1.5 };
  return view.tensor && holds(row, view.tensor.name) ? [{ type: "rect", x0, x1, y0: y - 0.5, y1: y + 0.5, line }] : [];
}

// A single cell is hard to see when it is thin. So a mark shows each row's first NaN or Inf, or else
// its peak, if that is at least 100 times its median.
function faultMarks(map, rows) {
  const marks = rows.flatMap(({ shown }, y) => {
    if (shown.includes(Infinity)) return [{ x: map.firsts[shown.indexOf(Infinity)], y, color: themed("bad"), symbol: "x" }];
    const peak = finiteInOrder(shown).at(-1);
    const x = map.firsts[shown.indexOf(peak)];
    return peak >= medianOf(shown) + 2 ? [{ x, y, color: "#e69f00", symbol: "triangle-up" }] : [];
  });
  const all = (key) => marks.map((mark) => mark[key]);
  const marker = { color: all("color"), symbol: all("symbol"), size: 9, line: { width: 1, color: themed("card") } };
  return { x: all("x"), y: all("y"), mode: "markers", marker, hoverinfo: "none" };
}

// Points at the tensor that each incident blames.
function culpritLabels(map, rows) {
  const [low, high] = shownSteps();
  const blaming = shownRun().findings.flat().filter((one) => one.is_incident && one.mode === map.mode);
  return blaming.flatMap(({ rule, tensor, step }) => {
    const y = rows.findIndex((row) => holds(row, tensor));
    if (y < 0 || step < low || step > high) return [];
    const look = { font: { color: themed("ink") }, bgcolor: themed("card"), bordercolor: themed("ink"), arrowcolor: themed("ink"), arrowhead: 2, arrowwidth: 1.5 };
    const text = `${rule === "nonfinite" ? "NaN or Inf" : rule} began here`;
    return [{ x: step, y, text, ax: step > (low + high) / 2 ? -90 : 90, ay: y < 2 ? 22 : -16, ...look }];
  });
}

// Labels leave out the modules that all rows lie within.
function labelsOf(rows) {
  const labels = rows.map(rowLabel);
  const start = labels[0].slice(0, labels[0].indexOf(".") + 1);
  const isShared = /^\D+$/.test(start) && labels.filter((label) => label.startsWith(start)).length > Math.max(0.8 * labels.length, 4);
  return isShared ? labels.map((label) => (label.startsWith(start) ? label.slice(start.length) : label)) : labels;
}

async function drawHeatMap(chart, map, rows, scale) {
  // A column reaches up to the next saved step.
  const edges = [...map.firsts, Math.max(map.lasts.at(-1), view.last ?? shownRun().last_steps[map.mode]) + 1].map((step) => step - 0.5);
  const [low, high] = shownSteps();
  const isThin = rows.length > MOST_ROWS || rows.some((row) => row.members);
  const traces = cellTraces(rows.map((row) => row.shown), scale, { x: edges, ygap: rows.length > MOST_ROWS ? 0 : 1 });
  if (isThin) traces.push(faultMarks(map, rows));
  // Each row is at least one pixel high.
  const height = Math.max(Math.min(rows.length, MOST_ROWS) * ROW_PIXELS, rows.length, 110);
  const labels = labelsOf(rows);
  const at = ({ points: [{ x, y }] }) => {
    const column = Math.max(map.firsts.findLastIndex((first) => first - 0.5 <= x), 0);
    return [ownerOf(rows[y], column), column];
  };
  chart.onkeydown = (event) => moveInMap(event, map, rows);
  await plotBySteps(chart, map.mode, traces, {
    height: height + 30,
    margin: SHARED_MARGIN,
    shapes: rows.flatMap((row, y) => frameOf(row, [low, high], y)),
    annotations: culpritLabels(map, rows),
    xaxis: { showgrid: false },
    yaxis: { ...ticks(rows.length, Math.ceil((rows.length * ROW_PIXELS) / height), (y) => plotlyText(labels[y], LONGEST_LABEL)), range: [rows.length - 0.5, -0.5] },
  }, {
    click: (event) => jumpTo(at(event)[0].tensor, map.firsts[at(event)[1]]),
    hover: (event) => showTip(describeCell(map, ...at(event)), event.event),
    unhover: hideTip,
  });
}

function mapKey(map, rows, isFolded) {
  const merged = map.firsts.some((first, i) => first !== map.lasts[i]);
  const what = isFolded ? "Each block shows its most extreme sublayer" : "Layers in execution order";
  const key = [`${what}, by saved ${map.mode} steps${merged ? " (the largest of several)" : ""}. Click a cell.`];
  const special = [...specialCells(), { value: NaN, color: themed("card"), name: "not saved" }];
  for (const { color, name } of special.filter(({ value }) => rows.some((row) => row.shown.includes(value)))) {
    key.push(element("span", { className: "swatch", style: `background: ${color}` }), name);
  }
  return key;
}

// Fills a section with one map, and with the grids of its repeated blocks.
async function drawMap(section, map) {
  const matches = matcher();
  const rows = map.rows.filter((row) => matches(row.tensor)).map((row) => {
    const usual = view.color === "change" ? medianOf(row.cells) : 0;
    return { ...row, shown: row.cells.map((cell) => cell - usual) };
  });
  const found = rows.length > MOST_ROWS ? stacksOf(rows) : [];
  byId("fold").parentElement.hidden &&= !found.length;
  const stacks = view.fold ? found : [];
  const keys = ["h2", ...(rows.length ? ["heat-map"] : []), "note", ...stacks.map((stack) => `stack ${stack.name}`)];
  const [, ...parts] = childrenFor(section, keys, (key) => {
    if (key === "h2") return element("h2", {}, map.title);
    if (key === "heat-map") return element("div", { className: key, tabIndex: 0, ariaLabel: `${map.title}: use the arrow keys` });
    return key === "note" ? note() : element("div", {});
  });
  if (!rows.length) return parts[0].replaceChildren(view.search ? "None matches the search." : "None was saved here.");
  const scale = colorScale(rows, new Set(map.measures).size > 1 ? "size" : map.measures[0]);
  parts[1].replaceChildren(...mapKey(map, rows, stacks.length));
  await drawHeatMap(parts[0], map, foldedRows(rows, stacks), scale);
  for (const [i, stack] of stacks.entries()) await drawStack(parts[i + 2], map, stack, columnInView(map), scale);
}

const isOnScreen = (part) => part.getBoundingClientRect().top < innerHeight + 50 && part.getBoundingClientRect().bottom > 0;

// The viewer loads a map only once it is on screen. The first also tells which layers changed most.
async function drawMaps() {
  const run = shownRun();
  const maps = listedMaps(run);
  const sections = childrenFor(byId("maps"), maps.length ? maps.map((map) => map.title) : [view.mode], (title) =>
    element("section", {}, maps.length ? element("h2", {}, title) : note(`No activation or gradient was saved in ${view.mode ?? "any"} steps.`)));
  if (!maps.length) showChanges(null);
  for (const [i, listed] of maps.entries()) {
    if (isServed && i > 0 && !isOnScreen(sections[i])) continue;
    const state = () => JSON.stringify([{ ...view, tensor: view.tensor?.name }, run.version, run.findings.length, themed("card")]);
    if (sections[i].drawn === state()) continue;
    const asked = JSON.stringify([place(), view.run, run.version]);
    const map = await loadMap(run, listed);
    if (i === 0) showChanges(map);
    // If the view has moved on while the map was loading, another drawing is waiting.
    const drawn = asked === JSON.stringify([place(), view.run, run.version]) ? state() : null;
    await drawMap(sections[i], map);
    sections[i].drawn = drawn;
  }
}
