// Shows the answer: the findings, or else the layers that changed most, and the comparisons of runs.

function linkTo(finding) {
  const tensor = shownRun().named.get(finding.tensor);
  const worker = shownRun().workers.includes(finding.worker) ? finding.worker : view.worker;
  const onclick = () => jumpTo(tensor, finding.step, { mode: finding.mode, worker });
  return tensor ? element("button", { onclick }, `Show ${tensor.label}`) : "";
}

function foldedList(title, items) {
  if (!items.length) return "";
  const list = element("ul", {}, ...items.map((item) => element("li", {}, ...item)));
  return element("details", {}, element("summary", {}, title), list);
}

function findingCard([cause, ...rest]) {
  const worker = shownRun().all_workers > 1 && cause.worker ? `, ${cause.worker}` : "";
  const when = element("span", { className: "note" }, `${cause.mode} step ${cause.step}${worker}`);
  const related = rest.map((one) => [element("strong", {}, one.rule), ` ${one.message} `, linkTo(one)]);
  // The advice to open the report, or to replay, is of no use once that has been done.
  const message = cause.message.replace(cause.replay ? / (To trace it, run|See:) tensortap[ .].*$/s : / See: tensortap report .*$/s, "");
  return element(
    "div",
    { className: cause.rule === "nonfinite" ? "finding nonfinite" : "finding" },
    element("h3", {}, cause.rule, when),
    element("p", {}, cause.is_incident && cause.rule !== "manual" ? message : cause.message),
    linkTo(cause),
    cause.replay ? element("p", { className: "replay", title: cause.replay }, cause.replay.replace(/\S*\/site-packages\//g, "")) : "",
    foldedList(counted(rest.length, "related finding"), related),
  );
}

function showFindings() {
  const { findings, checked, unchecked, is_checking: isChecking } = shownRun();
  const section = byId("findings");
  const key = JSON.stringify([view.run, findings, checked, unchecked, isChecking]);
  if (section.drawn === key) return;
  section.drawn = key;
  const changed = byId("changed") ?? element("div", { id: "changed" });
  const verdict = isChecking
    ? note(`${findings.length ? "" : "No incident was recorded. "}The rules are still running.`)
    : element("p", { className: "clean", title: checked.join(", "), hidden: findings.length > 0 }, `No finding from ${counted(checked.length, "rule")}.`);
  const lacks = Object.values(unchecked).map((reason) => [reason]);
  changed.hidden = findings.some(([cause]) => cause.is_incident);
  section.replaceChildren(
    element("h2", {}, "Findings"),
    ...findings.map(findingCard),
    findings.length && !isChecking ? "" : verdict,
    changed,
    foldedList(`${counted(lacks.length, "rule")} had nothing to check`, lacks),
  );
}

// Lists the rows of the first map whose size has changed most from their first to their last step.
function showChanges(map) {
  const changes = (map?.rows ?? []).flatMap(({ tensor, cells }) => {
    const finite = cells.filter(Number.isFinite);
    return finite.length > 1 ? [{ tensor, from: 10 ** finite[0], to: 10 ** finite.at(-1), size: Math.abs(finite.at(-1) - finite[0]) }] : [];
  });
  // A module often returns the output of its last layer, which need not be listed twice.
  const isNew = (change, i, all) => change.from !== all[i - 1]?.from || change.to !== all[i - 1].to;
  const most = changes.filter(({ size }) => size > 0.005).sort((a, b) => b.size - a.size).filter(isNew).slice(0, 4);
  const items = most.map(({ tensor, from, to }) => element(
    "li",
    {},
    element("button", { onclick: () => jumpTo(tensor, null) }, tensor.label),
    element("span", { className: "note" }, `${brief(from)} → ${brief(to)}`),
  ));
  const title = element("h4", {}, `The ${map?.title.toLowerCase()} that changed most`);
  byId("changed").replaceChildren(...(most.length ? [title, element("ul", {}, ...items)] : []));
  suggest("changed", most[0]?.tensor.name);
}

function drawProfile(section, run, profile) {
  const keys = ["h2", "p", ...(profile.names.length ? ["profile"] : [])];
  const [title, verdict, chart] = childrenFor(section, keys, (key) => (key === "profile" ? element("div", { className: key }) : element(key, {})));
  title.textContent = `Relative error of ${run.label} against ${runs[0].label}`;
  verdict.textContent = sentence(profile.message);
  verdict.className = profile.jump ? "finding" : profile.names.length ? "clean" : "note";
  if (!chart) return null;
  const drawable = (text) => numbers(text).map((value) => (value > 0 && value < 10 ? value : null));
  const [errors, limits] = [drawable(profile.errors), drawable(profile.limits)];
  const tensorAt = (x) => runs[0].named.get(profile.names[x]);
  const kinds = profile.names.map((_, x) => tensorAt(x)?.kind);
  const traces = [...new Set(kinds)].map((kind, i) => ({
    name: kind,
    y: errors.map((error, x) => (kinds[x] === kind ? error : null)),
    mode: "markers",
    marker: { size: errors.length > 200 ? 3 : 6, color: COLORS[i % COLORS.length] },
    hoverinfo: "none",
  })).filter((trace) => trace.y.some(Boolean));
  const limit = { name: "explained by rounding", y: limits, mode: "lines", line: { width: 1, shape: "hvh", color: themed("zero") }, hoverinfo: "skip" };
  const jump = profile.names.indexOf(profile.jump);
  const label = { x: jump, y: Math.log10(errors[jump] ?? 1), text: "first jump", ax: jump > errors.length / 4 ? -60 : 60, ay: 0, arrowhead: 2, standoff: 4, arrowcolor: themed("ink"), font: { color: themed("ink") } };
  return plot(chart, [limit, ...traces], {
    height: 220,
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "closest",
    annotations: jump < 0 ? [] : [label],
    xaxis: { title: { text: `tensors in execution order, at step ${profile.step}`, standoff: 4 }, fixedrange: true },
    yaxis: { type: "log", nticks: 6, minorloglabels: "complete" },
  }, {
    click: ({ points: [{ x }] }) => jumpTo(tensorAt(x), profile.step, { run: 0 }),
    hover: ({ points: [{ x, y }], event }) => showTip(`${tensorAt(x).label}\n${brief(y)}, by ${profile.sources[x]}`, event),
    unhover: hideTip,
  });
}

async function drawProfiles() {
  const others = runs.slice(1);
  const sections = childrenFor(byId("profiles"), others.map((run) => run.label), () => element("section", {}, note("Comparing the runs…")));
  for (const [i, run] of others.entries()) {
    const profile = await loadProfile(run);
    await drawProfile(sections[i], run, profile);
    suggest("jump", profile.jump);
  }
}
