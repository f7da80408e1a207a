// Finds a model's repeated blocks, and draws them as a grid of block by sublayer.

const FEWEST_BLOCKS = 4;
const WHOLE_BLOCK = "(block)";

// Splits `layers.3.mlp.up` into its stack `layers`, its block 3 and its sublayer `mlp.up`.
function blockOf({ layer, part }) {
  const [, stack, number, rest] = /^((?:.*?\.)??)(\d+)(?:\.(.+))?$/.exec(layer) ?? [];
  if (number === undefined) return null;
  return { stack, number: Number(number), isInner: Boolean(rest), sublayer: `${rest ?? WHOLE_BLOCK} ${part}`.trim() };
}

// Returns the stacks of blocks, each with its rows by sublayer and block.
function stacksOf(rows) {
  const stacks = new Map();
  for (const row of rows) {
    const block = blockOf(row.tensor);
    if (!block) continue;
    if (!stacks.has(block.stack)) stacks.set(block.stack, { name: block.stack, numbers: new Set(), sublayers: new Map() });
    const stack = stacks.get(block.stack);
    if (!stack.sublayers.has(block.sublayer)) stack.sublayers.set(block.sublayer, new Map());
    stack.sublayers.get(block.sublayer).set(block.number, row);
    stack.numbers.add(block.number);
    stack.hasInner ||= block.isInner;
  }
  const repeated = [...stacks.values()].filter((stack) => stack.hasInner && stack.numbers.size >= FEWEST_BLOCKS);
  return repeated.map((stack) => ({ ...stack, numbers: [...stack.numbers].sort((a, b) => a - b) }));
}

// Replaces the rows of each block by one, whose cells are their most extreme ones.
function foldedRows(rows, stacks) {
  const names = new Set(stacks.map((stack) => stack.name));
  const weight = (cell) => (Number.isNaN(cell) ? -Infinity : view.color === "change" && cell !== -Infinity ? Math.abs(cell) : cell);
  const folded = new Map();
  for (const row of rows) {
    const block = blockOf(row.tensor);
    const key = names.has(block?.stack) ? `${block.stack}${block.number}` : row;
    if (key === row) {
      folded.set(row, row);
      continue;
    }
    if (!folded.has(key)) folded.set(key, { label: key, shown: [...row.shown], owners: row.shown.map(() => row), members: [] });
    const { shown, owners, members } = folded.get(key);
    members.push(row);
    row.shown.forEach((cell, column) => {
      if (weight(cell) > weight(shown[column]) || Number.isNaN(shown[column])) [shown[column], owners[column]] = [cell, row];
    });
  }
  return [...folded.values()];
}

// Draws one stack at one column of the map. Below it is one sublayer's size over the depth.
async function drawStack(parent, map, stack, column, scale) {
  const [title, grid, profile] = childrenFor(parent, ["h4", "grid", "depth"], (key) =>
    (key === "h4" ? element("h4", {}) : element("div", { className: key })));
  const sublayers = [...stack.sublayers.keys()];
  const rowAt = (x, y) => stack.sublayers.get(sublayers[y]).get(stack.numbers[x]);
  title.textContent = `${stack.name}N by sublayer, at ${stepsOf(map, column)}`;
  const cells = sublayers.map((_, y) => stack.numbers.map((_, x) => rowAt(x, y)?.shown[column] ?? NaN));
  const frames = sublayers.flatMap((_, y) => stack.numbers.flatMap((_, x) => frameOf(rowAt(x, y), [x - 0.5, x + 0.5], y)));
  const stride = Math.ceil(stack.numbers.length / 32);
  const xaxis = { ...ticks(stack.numbers.length, stride, (x) => String(stack.numbers[x])), fixedrange: true, range: [-0.5, stack.numbers.length - 0.5] };
  const click = ({ points: [{ x, y }] }) => rowAt(x, y) && jumpTo(rowAt(x, y).tensor, map.firsts[column]);
  await plot(grid, cellTraces(cells, { ...scale, showscale: false }, { xgap: 1, ygap: 1 }), {
    height: sublayers.length * ROW_PIXELS + 14,
    margin: { ...SHARED_MARGIN, b: 8 },
    shapes: frames,
    xaxis: { ...xaxis, showticklabels: false, ticks: "" },
    yaxis: { ...ticks(sublayers.length, 1, (y) => plotlyText(sublayers[y], LONGEST_LABEL)), range: [sublayers.length - 0.5, -0.5] },
  }, {
    click,
    hover: ({ points: [{ x, y }], event }) => rowAt(x, y) && showTip(describeCell(map, rowAt(x, y), column), event),
    unhover: hideTip,
  });

  const chosen = view.tensor && blockOf(view.tensor)?.sublayer;
  const sublayer = [chosen, WHOLE_BLOCK, sublayers[0]].find((one) => stack.sublayers.has(one));
  const y = sublayers.indexOf(sublayer);
  const sizes = stack.numbers.map((_, x) => 10 ** rowAt(x, y)?.cells[column]);
  const trace = { y: sizes.map((size) => (size > 0 && size < Infinity ? size : null)), mode: "lines+markers", line: { width: 1.5, color: COLORS[0] }, marker: { size: 4 }, hovertemplate: "%{y:.3~g}<extra></extra>" };
  await plot(profile, [trace], {
    height: 90,
    margin: SHARED_MARGIN,
    annotations: [marginLabel(`${plotlyText(sublayer, 18)}<br>over the blocks`)],
    xaxis,
    yaxis: { type: "log", nticks: 3, minorloglabels: "complete" },
  }, { click: ({ points: [{ x }] }) => click({ points: [{ x, y }] }) });
}

function marginLabel(text) {
  const place = { xref: "paper", x: 0, xshift: -SHARED_MARGIN.l, xanchor: "left", yref: "paper", y: 0.5 };
  return { text, ...place, align: "left", showarrow: false, font: { color: themed("ink") } };
}
