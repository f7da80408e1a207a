// Draws the losses and the vitals. The runs are overlaid, each in a colour of its own.

function overlaidLines(charts, nameOf) {
  return charts.flatMap(({ run, chart }) => (chart?.curves ?? []).map((curve, i) => {
    if (runs.length === 1) return line(nameOf(curve), curve, i);
    const name = `${plotlyText(run.label, 24)}: ${plotlyText(nameOf(curve), 20)}`;
    return { ...line(name, curve, runs.indexOf(run), i), name };
  }));
}

const nonfiniteSteps = (chart) => chart.curves.flatMap((curve) => curve.nonfinite);

async function drawLossesAndVitals() {
  const all = await Promise.all(overlaidRuns().map(async (run) => ({ run, ...(await loadCurves(run)) })));
  const [{ losses, vitals }] = all;
  const lines = overlaidLines(all.map((one) => ({ run: one.run, chart: one.losses })), (curve) => `${curve.label} (${curve.mode})`);
  byId("log").parentElement.hidden = byId("losses").hidden = !lines.length;
  byId("log").checked = view.log ?? suitsLog(lines);
  const more = losses.more ? `${losses.more} more are under “losses” in the search.` : "";
  byId("losses-note").textContent = lines.length ? more : 'No loss was saved. Call hook.save_scalar("loss", loss).';
  if (lines.length) {
    await plotLines(byId("losses"), losses.axis, lines, nonfiniteSteps(losses), {
      height: 170,
      log: byId("log").checked,
      margin: { ...SHARED_MARGIN, t: 24 },
      annotations: [marginLabel(`Loss<br>by ${losses.axis ?? ""} step`)],
    });
  }
  const charts = childrenFor(byId("vitals"), vitals.map((one) => one.title), () => element("div", { className: "vital" }));
  for (const [i, vital] of vitals.entries()) {
    const own = overlaidLines(all.map((one) => ({ run: one.run, chart: one.vitals.find(({ title }) => title === vital.title) })), () => vital.title);
    await plotLines(charts[i], vital.axis, own, nonfiniteSteps(vital), {
      height: i ? 64 : 90,
      log: suitsLog(own),
      showlegend: false,
      margin: SHARED_MARGIN,
      annotations: [marginLabel(vital.title)],
      ...(!suitsLog(own) && { yaxis: { nticks: 3, rangemode: "tozero" } }),
    });
  }
}
