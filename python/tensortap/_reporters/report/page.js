// Builds the page: the findings, the losses and the search, and handles clicks.

const MOST_MATCHES = 200;
const STATES = { finished: "finished", live: "still running", dead: "ended without closing" };
const view = { mode: null, worker: null, tensor: null };
const mapCells = new Map();

// Draws one thing at a time, so that a slow drawing never replaces a later one.
let drawing = Promise.resolve();
function enqueue(draw) {
  document.body.ariaBusy = "true";
  const mine = drawing.then(draw).catch(reportError).then(() => {
    if (drawing === mine) document.body.ariaBusy = "false";
  });
  drawing = mine;
}

function choose(tensor, step = Infinity) {
  view.tensor = tensor;
  for (const button of byId("matches").children) {
    button.ariaCurrent = String(button.tensor === tensor);
    if (button.tensor === tensor) reveal(byId("matches"), button);
  }
  enqueue(async () => drawTensor(byId("tensor"), tensor, await unpacked(tensor.details), view, step));
}

function reveal(list, row) {
  const offset = row.offsetTop - list.scrollTop;
  if (offset < 0 || offset + row.offsetHeight > list.clientHeight) list.scrollTop = row.offsetTop;
}

// On a narrow screen the tensor's panel is at the bottom of the page, so scroll to it.
function jumpTo(tensor, step) {
  choose(tensor, step);
  if (matchMedia("(max-width: 900px)").matches) enqueue(() => byId("tensor").scrollIntoView());
}

function linkTo(finding) {
  const tensor = tensorNamed.get(finding.tensor);
  if (!tensor) return "";
  const onclick = () => {
    setView(finding);
    jumpTo(tensor, finding.step);
  };
  return element("button", { onclick }, `Show ${tensor.label}`);
}

function foldedList(title, items) {
  if (!items.length) return "";
  const list = element("ul", {}, ...items.map((item) => element("li", {}, ...item)));
  return element("details", {}, element("summary", {}, title), list);
}

function showFindings() {
  const section = byId("findings");
  for (const [cause, ...rest] of report.findings) {
    const worker = report.all_workers > 1 && cause.worker ? `, ${cause.worker}` : "";
    const when = element("span", { className: "note" }, `${cause.mode} step ${cause.step}${worker}`);
    const related = rest.map((one) => [element("strong", {}, one.rule), ` ${one.message} `, linkTo(one)]);
    section.append(element(
      "div",
      { className: cause.rule === "nonfinite" ? "finding nonfinite" : "finding" },
      element("h3", {}, cause.rule, when),
      element("p", {}, cause.message),
      linkTo(cause),
      foldedList(counted(rest.length, "related finding"), related),
    ));
  }
  if (!report.findings.length) {
    const text = `No finding from ${counted(report.checked.length, "rule")}.`;
    section.append(element("p", { className: "clean", title: report.checked.join(", ") }, text));
  }
  const unchecked = Object.values(report.unchecked).map((reason) => [reason]);
  section.append(foldedList(`${counted(unchecked.length, "rule")} lacked data`, unchecked));
}

function drawLosses(chooseScale) {
  const { axis, curves, more } = report.losses[view.worker];
  byId("log").parentElement.hidden = byId("losses").hidden = !curves.length;
  byId("losses-note").textContent = more ? `${more} more are under “losses” in the search.` : "";
  if (!curves.length) {
    byId("losses-note").textContent = 'No loss was saved. Call hook.save_scalar("loss", loss).';
    return null;
  }
  const lines = curves.map((curve, index) =>
    line(`${tensorNamed.get(curve.tensor).label} (${curve.mode})`, curve, index));
  if (chooseScale) byId("log").checked = suitsLog(lines);
  const isIncident = (one) => ["nonfinite", "spike", "manual"].includes(one.rule) && one.mode === axis;
  const incidents = report.findings.flat().filter(isIncident);
  const axisTitle = `${axis ?? ""} step`;
  const options = { height: 210, log: byId("log").checked, axisTitle, incidents };
  return plotLines(byId("losses"), lines, curves.flatMap((curve) => curve.nonfinite), options);
}

function matcher() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  return (tensor) => {
    const text = [tensor.label, tensor.layer_class, ...tensor.collections].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
}

async function drawMaps() {
  clear(byId("maps"));
  const maps = report.heat_maps.filter((map) => map.mode === view.mode && map.worker === view.worker);
  if (!maps.length) {
    const text = `No activation or gradient was saved in ${view.mode ?? "any"} steps.`;
    byId("maps").append(element("section", {}, note(text)));
  }
  const matches = matcher();
  for (const map of maps) {
    if (!mapCells.has(map)) mapCells.set(map, (await unpacked(map.rows)).map(numbers));
    const shown = [...map.tensors.keys()].filter((row) => matches(report.tensors[map.tensors[row]]));
    const section = element("section", {}, element("h2", {}, map.title));
    byId("maps").append(section);
    if (shown.length) await drawHeatMap(section, map, mapCells.get(map), shown, jumpTo);
    else section.append(note("None matches the search."));
  }
}

function showMatches() {
  const found = report.tensors.filter(matcher());
  byId("matches").replaceChildren(...found.slice(0, MOST_MATCHES).map((tensor) => element(
    "button",
    { tensor, ariaCurrent: String(tensor === view.tensor), onclick: () => choose(tensor) },
    element("span", {}, tensor.label),
    tensor.nonfinite
      ? element("span", { className: "note bad" }, "NaN or Inf")
      : element("span", { className: "note" }, tensor.layer_class || tensor.kind),
  )));
  const cut = found.length > MOST_MATCHES ? `; the first ${MOST_MATCHES} are listed` : "";
  const all = counted(report.tensors.length, "tensor");
  byId("match-count").textContent = `${found.length.toLocaleString("en")} of ${all}${cut}`;
}

function setView({ mode, worker }) {
  if (!report.workers.includes(worker)) worker = view.worker;
  if (mode === view.mode && worker === view.worker) return;
  Object.assign(view, { mode, worker });
  byId("mode").value = mode;
  byId("worker").value = worker;
  enqueue(() => drawLosses(true));
  enqueue(drawMaps);
}

function showHeader() {
  const steps = Object.entries(report.last_steps).map(([mode, last]) => `${mode} to step ${last}`);
  const some = report.workers.length < report.all_workers ? `charts of ${report.workers.length} of ` : "";
  const facts = [STATES[report.state], ...steps, some + counted(report.all_workers, "worker")];
  byId("summary").textContent = facts.join(" · ");
  for (const [id, options] of [["mode", Object.keys(report.last_steps)], ["worker", report.workers]]) {
    byId(id).append(...options.map((option) => new Option(option)));
    byId(id).parentElement.hidden = options.length < 2;
    byId(id).onchange = () => {
      setView({ mode: byId("mode").value, worker: byId("worker").value });
      if (view.tensor) choose(view.tensor);
    };
  }
}

function start() {
  showHeader();
  showFindings();
  showMatches();
  const [cause] = report.findings[0] ?? [];
  view.worker = report.workers[0];
  setView(cause ?? { mode: Object.keys(report.last_steps)[0] });
  const first = tensorNamed.get(cause?.tensor) ?? report.tensors[0];
  if (first) choose(first, cause?.step);

  let typing;
  byId("log").onchange = () => enqueue(() => drawLosses(false));
  byId("search").onkeydown = ({ key }) => key === "Enter" && byId("matches").firstChild?.click();
  byId("search").oninput = () => {
    showMatches();
    clearTimeout(typing);
    typing = setTimeout(() => enqueue(drawMaps), 200);
  };
}

start();
