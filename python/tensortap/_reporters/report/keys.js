// Handles the keyboard.

function moveInList(by) {
  const found = shownRun().tensors.filter(matcher());
  const next = found[Math.min(Math.max(found.indexOf(view.tensor) + by, 0), found.length - 1)];
  if (next) update({ tensor: next });
}

async function moveStep(by) {
  const [listed] = listedMaps(shownRun());
  if (!listed) return;
  const map = await loadMap(shownRun(), listed);
  update({ step: map.firsts[columnInView(map) + by] ?? view.step });
}

// Zooms around the step in view.
function zoomBy(factor) {
  const [low, high] = shownSteps();
  const middle = view.step ?? (low + high) / 2;
  const [first, last] = [low, high].map((end) => Math.round(middle + (end - middle) * factor));
  const isWhole = first <= 0 && last >= shownRun().last_steps[view.mode];
  update(isWhole ? { first: null, last: null } : { first: Math.max(first, 0), last });
}

function moveInMap(event, map, rows) {
  const [across, down] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key] ?? [];
  if (across === undefined) return;
  event.preventDefault();
  const column = Math.min(Math.max(columnInView(map) + across, 0), map.firsts.length - 1);
  const now = rows.findIndex((row) => holds(row, view.tensor?.name));
  const row = rows[Math.min(Math.max(now + down, 0), rows.length - 1)];
  update({ tensor: now >= 0 && !down ? view.tensor : ownerOf(row, column).tensor, step: map.firsts[column] });
}

const SHORTCUTS = {
  "/": () => byId("search").focus(),
  j: () => moveInList(1),
  k: () => moveInList(-1),
  "]": () => moveStep(1),
  "[": () => moveStep(-1),
  "+": () => zoomBy(0.5),
  "-": () => zoomBy(2),
  0: () => update({ first: null, last: null }),
};
const KEYS_OF_SEARCH = {
  ArrowDown: () => moveInList(1),
  ArrowUp: () => moveInList(-1),
  Enter: () => byId("matches").firstChild?.click(),
  Escape: () => byId("search").blur(),
};

function handleKey(event) {
  const action = (event.target === byId("search") ? KEYS_OF_SEARCH : SHORTCUTS)[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target.tagName === "SELECT") return;
  event.preventDefault();
  action();
}
