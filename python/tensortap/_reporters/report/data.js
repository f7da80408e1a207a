// Gets the data of the runs: from the file in a report, and from the server in `tensortap view`.

const { is_served: isServed, poll_milliseconds: pollMilliseconds, runs } = JSON.parse(document.getElementById("contents").textContent);

// What the page shows. The link holds all of it. A range of null is that of the whole run.
const view = {
  run: 0, mode: null, worker: null, tensor: null, step: null, first: null, last: null,
  search: "", color: null, fold: true, log: null, theme: "",
};
const shownRun = () => runs[view.run];
const overlaidRuns = () => [shownRun(), ...runs.filter((run) => run !== shownRun())];

function shownSteps() {
  if (view.first !== null) return [view.first - 0.5, view.last + 0.5];
  return [-0.5, Math.max(...runs.map((run) => run.last_steps[view.mode] ?? 0)) + 0.5];
}

async function ask(run, part, parameters = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value !== null);
  const answer = await fetch(`runs/${runs.indexOf(run)}/${part}?${new URLSearchParams(given)}`);
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json();
}

const place = () => ({ mode: view.mode, worker: view.worker, first: view.first, last: view.last });

// Keeps the latest answer under `slot`, for as long as the question and the run stay the same.
function remembered(run, slot, question, load) {
  const key = JSON.stringify([question, run.version]);
  run.answers ??= new Map();
  if (run.answers.get(slot)?.key !== key) {
    const answer = load();
    answer.catch(() => run.answers.delete(slot));
    run.answers.set(slot, { key, answer });
  }
  return run.answers.get(slot).answer;
}

// Returns whether the run has changed.
async function refresh(run) {
  if (isServed) {
    const summary = await ask(run, "summary");
    if (JSON.stringify(summary) === run.summary) return false;
    if (summary.tensors_version !== run.tensors_version) summary.tensors = await ask(run, "tensors");
    const { tensors, ...rest } = summary;
    Object.assign(run, summary, { summary: JSON.stringify(rest) });
  }
  run.named = new Map(run.tensors.map((tensor) => [tensor.name, tensor]));
  return true;
}

async function loadCurves(run) {
  if (!isServed) return run.curves[view.worker] ?? run.curves[run.workers[0]];
  // The losses are drawn over the training steps, whichever mode is in view.
  const question = view.mode === Object.keys(run.last_steps)[0] ? place() : { worker: view.worker };
  return remembered(run, "curves", question, () => ask(run, "curves", question));
}

// Returns the tensor's details by worker and mode.
async function loadDetails(run, name) {
  if (!run.named.has(name)) return {};
  if (!isServed) return unpacked(run.named.get(name).details);
  const question = { ...place(), name, step: view.step };
  return remembered(run, "details", question, () => ask(run, "details", question));
}

function listedMaps(run) {
  return run.heat_maps.filter((map) => map.mode === view.mode && (isServed || map.worker === view.worker));
}

function loadMap(run, listed) {
  const question = isServed ? { ...place(), kind: listed.kind } : [listed.mode, listed.worker];
  return remembered(run, listed.title, question, async () => {
    const map = { ...listed, ...(isServed && (await ask(run, "map", question))) };
    const cells = (await unpacked(map.rows)).map(numbers);
    const rows = map.names.map((name, i) => ({ tensor: run.named.get(name), measure: map.measures[i], cells: cells[i] }));
    // A live run may have a tensor that the page has not heard of yet.
    return { ...map, rows: rows.filter((row) => row.tensor) };
  });
}

// The comparison of the first run with this one. It is made again while either run is young.
async function loadProfile(run) {
  if (!isServed) return run.profile;
  const key = JSON.stringify([run, runs[0]].map((one) => [one.tensors_version, one.state]));
  if (run.profileKey !== key) Object.assign(run, { profileKey: key, asked: ask(run, "profile") });
  return (run.profile = await run.asked);
}

// Returns the name that another run has for a tensor of the run in view.
function counterpart(run, name) {
  const translated = (text, from, to) => to?.[from.indexOf(text)] ?? text;
  const [ours, theirs] = [shownRun().profile, run.profile];
  return translated(translated(name, ours?.other_names ?? [], ours?.names), theirs?.names ?? [], theirs?.other_names);
}
