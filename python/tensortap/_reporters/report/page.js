// Keeps the page, the link and `view` in step, and follows a live run.

const MOST_MATCHES = 200;
const STATES = { finished: "finished", live: "still running", dead: "ended without closing" };
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function showTrouble(error) {
  const isGone = error instanceof TypeError && /fetch|load/i.test(error.message);
  byId("trouble").hidden = !error;
  byId("trouble").textContent = isGone ? "tensortap view does not answer. The page goes on once it does." : sentence(error?.message ?? "");
  if (error && !isServed) reportError(error);
}

// Returns a function that asks for a drawing. One runs at a time, so that a slow one never replaces
// a later one, and all that are asked for meanwhile become one.
let drawings = 0;
function drawer(draw, after = () => null) {
  let [latest, isWaiting] = [Promise.resolve(), false];
  return () => {
    if (isWaiting) return latest;
    isWaiting = true;
    document.body.ariaBusy = String(++drawings > 0);
    latest = latest.then(after).then(() => {
      isWaiting = false;
      return draw();
    }).catch(showTrouble).then(() => (document.body.ariaBusy = String(--drawings > 0)));
    return latest;
  };
}

// The tensor comes first, and the browser gets to paint it before the slower maps are drawn.
let tensorDrawn;
const redrawTensor = drawer(() => drawTensor().then(revealInList));
const redrawCurves = drawer(drawLossesAndVitals);
const redrawProfiles = drawer(drawProfiles);
const redrawMaps = drawer(drawMaps, () => tensorDrawn?.then(() => new Promise((go) => setTimeout(go, 30))));

function matcher() {
  const words = view.search.toLowerCase().split(/\s+/);
  return (tensor) => {
    const text = [tensor.label, tensor.layer_class, ...tensor.collections].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
}

function showMatches() {
  const found = shownRun().tensors.filter(matcher());
  // A long list shows the part that holds the tensor in view.
  const start = Math.floor(Math.max(found.indexOf(view.tensor), 0) / MOST_MATCHES) * MOST_MATCHES;
  const listed = found.slice(start, start + MOST_MATCHES);
  const list = byId("matches");
  const buttons = childrenFor(list, listed.map((one) => one.name), (_, i) => element(
    "button",
    { tabIndex: -1, onclick: () => update({ tensor: shownRun().named.get(listed[i].name) }) },
    element("span", {}, listed[i].label),
    listed[i].nonfinite
      ? element("span", { className: "note bad" }, "NaN or Inf")
      : element("span", { className: "note" }, listed[i].layer_class || listed[i].kind),
  ));
  buttons.forEach((button, i) => (button.ariaCurrent = String(listed[i] === view.tensor)));
  const cut = found.length > MOST_MATCHES ? `; ${start + 1} to ${start + listed.length} are listed` : "";
  byId("match-count").textContent = `${found.length.toLocaleString("en")} of ${counted(shownRun().tensors.length, "tensor")}${cut}`;
}

// The list's height depends on the charts below it, so this runs after they are drawn.
function revealInList() {
  const list = byId("matches");
  const button = list.querySelector('[aria-current="true"]');
  if (!button || button === list.revealed) return;
  list.revealed = button;
  const offset = button.offsetTop - list.scrollTop;
  if (offset < 0 || offset + button.offsetHeight > list.clientHeight) list.scrollTop = button.offsetTop - list.clientHeight / 2;
}

function showHeader() {
  const run = shownRun();
  const steps = Object.entries(run.last_steps).map(([mode, last]) => `${mode} to step ${last}`);
  const some = run.workers.length < run.all_workers ? `charts of ${run.workers.length} of ` : "";
  byId("summary").textContent = [STATES[run.state], ...steps, some + counted(run.all_workers, "worker")].join(" · ");
  const choices = { run: runs.map((one) => one.label), mode: Object.keys(run.last_steps), worker: run.workers };
  for (const [id, options] of Object.entries(choices)) {
    childrenFor(byId(id), options, (text, i) => new Option(text, id === "run" ? i : text));
    byId(id).parentElement.hidden = options.length < 2;
  }
  for (const id of ["run", "mode", "worker", "color", "theme", "search"]) {
    if (byId(id).value !== String(view[id])) byId(id).value = view[id];
  }
  byId("fold").checked = view.fold;
  byId("whole").hidden = view.first === null;
  document.documentElement.dataset.theme = view.theme || (prefersDark.matches ? "dark" : "light");
}

// Until the user chooses a tensor, the page shows the one that best answers what went wrong.
const suggested = {};
function suggest(reason, name) {
  if (!name || suggested[reason]) return;
  suggested[reason] = name;
  if (view.isTensorDefault) update({});
}

// Fills in what the view lacks, or what the run does not have. The first finding decides.
function complete() {
  if (!runs[view.run]) view.run = 0;
  const { findings, last_steps: lastSteps, workers, named, tensors } = shownRun();
  const [cause] = findings[0] ?? [];
  const modes = Object.keys(lastSteps);
  if (!modes.includes(view.mode)) view.mode = modes.includes(cause?.mode) ? cause.mode : modes[0] ?? null;
  if (!workers.includes(view.worker)) view.worker = workers.includes(cause?.worker) ? cause.worker : workers[0];
  view.tensor = view.isTensorDefault ? null : named.get(view.tensor?.name);
  view.isTensorDefault = !view.tensor;
  const answers = [cause?.is_incident && cause.tensor, suggested.jump, cause?.tensor, suggested.changed];
  view.tensor ??= answers.map((name) => named.get(name)).find(Boolean) ?? tensors.find((one) => one.kind === "output") ?? tensors[0] ?? null;
  if (view.isTensorDefault && cause?.is_incident && cause.mode === view.mode) view.step ??= cause.step;
  view.color ??= cause?.rule === "spike" ? "change" : "size";
  if (!(view.first < view.last) || view.first === null) view.first = view.last = null;
  else view.first = Math.max(view.first, 0);
}

// Changes the view, and draws what depends on the change. With no change, it draws everything.
function update(change) {
  const isOtherAxis = change?.mode && change.mode !== view.mode;
  Object.assign(view, isOtherAxis && { first: null, last: null, step: null }, change, change?.tensor && { isTensorDefault: false });
  complete();
  const { isTensorDefault, ...kept } = { ...view, tensor: view.isTensorDefault ? null : view.tensor?.name };
  const given = Object.entries(kept).filter(([, value]) => value !== null && value !== undefined && value !== "");
  history.replaceState(null, "", `#${new URLSearchParams(given)}`);
  showHeader();
  showFindings();
  showMatches();
  const isOnly = (...keys) => change && Object.keys(change).length && Object.keys(change).every((key) => keys.includes(key));
  if (!isOnly("search", "color", "fold", "log")) tensorDrawn = redrawTensor();
  if (!isOnly("tensor", "step", "search", "color", "fold")) redrawCurves();
  if (!change || "theme" in change) redrawProfiles();
  redrawMaps();
}

// On a narrow screen the tensor's panel is at the bottom of the page, so scroll to it.
function jumpTo(tensor, step, more = {}) {
  update({ ...more, tensor, step });
  if (matchMedia("(max-width: 900px)").matches) tensorDrawn.then(() => byId("tensor").scrollIntoView());
}

function readLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  const number = (key) => (/^\d+$/.test(link.get(key)) ? Number(link.get(key)) : null);
  const choice = (key, ...options) => options.find((option) => String(option) === link.get(key)) ?? null;
  Object.assign(view, {
    run: number("run") ?? 0, mode: link.get("mode"), worker: link.get("worker"),
    tensor: { name: link.get("tensor") }, isTensorDefault: false,
    step: number("step"), first: number("first"), last: number("last"), search: link.get("search") ?? "",
    color: choice("color", "size", "change"), fold: choice("fold", false) ?? true,
    log: choice("log", true, false), theme: choice("theme", "light", "dark") ?? "",
  });
  update();
}

// Calls `ask` again and again, and shows any error until it succeeds.
async function keepAsking(ask, milliseconds) {
  for (let hadTrouble = false; ; ) {
    try {
      if (!document.hidden) await ask(hadTrouble);
      if (hadTrouble) showTrouble(null);
      hadTrouble = false;
    } catch (error) {
      showTrouble(error);
      hadTrouble = true;
    }
    await new Promise((go) => setTimeout(go, milliseconds));
  }
}

function follow() {
  keepAsking(async (hadTrouble) => {
    if ((await Promise.all(runs.map(refresh))).includes(true) || hadTrouble) update();
  }, pollMilliseconds);
  // The rules read the whole run, so they wait until the first screen is drawn.
  redrawMaps().then(() => keepAsking(async () => {
    const run = shownRun();
    const key = JSON.stringify([run.version, run.state]);
    if (run.checkedAt !== key || run.is_checking) await ask(run, "check");
    run.checkedAt = key;
  }, 1000));
}

async function start() {
  await Promise.all(runs.map(refresh));
  readLink();
  for (const id of ["mode", "worker", "color", "theme"]) byId(id).onchange = () => update({ [id]: byId(id).value });
  for (const id of ["log", "fold"]) byId(id).onchange = () => update({ [id]: byId(id).checked });
  byId("run").onchange = () => update({ run: Number(byId("run").value) });
  byId("whole").onclick = SHORTCUTS[0];
  byId("search").oninput = () => update({ search: byId("search").value });
  prefersDark.onchange = () => update();
  addEventListener("hashchange", readLink);
  addEventListener("keydown", handleKey);
  if (!isServed) return;
  for (const event of ["scroll", "resize"]) addEventListener(event, redrawMaps);
  follow();
}

start().catch(showTrouble);
