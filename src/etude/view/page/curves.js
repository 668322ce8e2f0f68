// The first tab: a card for each run, its findings, and its metrics.

const AXES = { Steps: "step", Episodes: "total_episodes", Seconds: "total_seconds" };
const HEALTH = {
  loss_on_examples: "Loss on the examples",
  validation_loss: "Validation loss",
  validation_accuracy: "Validation preference accuracy",
  reward_mean: "Reward",
  entropy: "Entropy, nats",
  tied_share: "Groups that tied",
  truncated_share: "Replies cut off",
  gap: "Sampler against trainer, nats",
  grad_norm: "Gradient norm",
  kl: "KL to the reference",
  explained_variance: "Critic: explained variance",
  q_return_correlation: "Critic: Q against return",
  seconds: "Seconds a step",
};
const BROKEN = ["failed", "stopped", "unreadable"];

function heldOutNote({ split, tasks, episodes, failed, overlap }) {
  const faults = failed && `${number(failed)} of ${number(episodes)} episodes were faults, and count as failures`;
  return [`${split}, ${counted(tasks, "task")}`, faults, overlap && `${number(overlap)} of the tasks were trained on`].filter(Boolean).join(" · ");
}

function headline(run) {
  const [before, after] = [run.held_out[0], run.held_out.at(-1)];
  if (after.failed === after.episodes) return problem(`Every held-out episode of step ${after.step} was a fault: ${after.error}`);
  const when = after.step === 0 ? " before training" : after.step < run.steps ? ` at step ${after.step}` : "";
  return [
    h(
      "p.headline",
      h("b", `${after === before ? "" : `${percent(before.success)} → `}${percent(after.success)}`),
      h("span.quiet", ` held out${when} (${interval(after.success_interval)})`),
    ),
    h("p.quiet.small", heldOutNote(after), " · ", link({ tab: "Diagnosis", run: run.id, of: "", against: "", pair: "" }, "What fails?")),
  ];
}

function runFacts(run) {
  const total = Object.values(run.time).reduce((a, b) => a + b);
  const parts = total ? Object.entries(run.time).map(([name, seconds]) => [name, seconds / total]) : [];
  return [
    h("p.quiet", `${run.method} · ${run.env} · ${run.model}`),
    run.held_out.length > 0 && headline(run),
    h("p.quiet", `${number(run.steps)} steps · ${number(run.episodes)} episodes · ${number(Math.round(total))} s`),
    h(".split", parts.map(([, share], n) => h("i", { style: `flex:${share};opacity:${1 - 0.36 * n}` }))),
    h("p.quiet.small", parts.map(([name, share]) => `${Math.round(100 * share)}% ${name}`).join(" · ")),
    run.state === "stopped" && problem("Its trainer is no longer running, and did not finish."),
    ["stopped", "interrupted", "failed"].includes(run.state) && h("p.small", "Continue with ", h("code", run.resume)),
  ];
}

function runCard(run) {
  return h(
    "section.card.run",
    { style: `--own:${colour(run)}` },
    h("header", h("h2", run.name), h(`span.chip${BROKEN.includes(run.state) ? ".bad" : ""}`, run.state)),
    run.curves && runFacts(run),
    run.error && problem(run.error),
  );
}

function fileList(files) {
  const items = files.map((file) =>
    h(
      "li",
      file.error ? h("b", file.name) : link({ tab: file.is_scored ? "Diagnosis" : "Episodes", run: file.id, of: "", against: "", pair: "", open: "" }, file.name),
      file.error ? problem(file.error) : h("span.quiet", counted(file.episodes, "episode"), file.is_scored && `, ${percent(file.success)} succeeded`),
    ),
  );
  return items.length > 0 && h("section.card.files", h("h2", "Files of episodes"), h("ul", items));
}

function findings(runs) {
  const items = runs.flatMap((run) =>
    run.findings.map(({ first, last, count, message }) =>
      h(
        "li",
        h("b", { style: `color:${colour(run)}` }, run.name),
        h("span", message),
        count > 0 && h("span.chip", count > 1 ? `${count} of steps ${first} to ${last}` : `step ${last}`),
      ),
    ),
  );
  return items.length > 0 && h("section.card.findings", h("h2", "Findings"), h("ul", items));
}

function figure(runs, axis, key, title, size = {}) {
  const series = runs.map((run) => ({
    name: run.name,
    colour: colour(run),
    points: (run.curves[key] ?? []).map((y, n) => [run.curves[axis][n], y]).filter(([, y]) => y !== null),
    marks: (key === "success" ? run.held_out : []).map((result) => [result[axis], result.success, ...result.success_interval]),
    level: key === "success" ? run.random_success : null,
  }));
  if (!series.some((each) => each.points.length || each.marks.length)) return null;
  const share = key === "success" || key === "validation_accuracy" || key.endsWith("_share");
  return h("section.card.figure", h("h2", title), key === "success" && legend(series), chart(series, { share, ...size }));
}

function legend(series) {
  const random = (each) => each.level !== null && h("span.quiet", ` (dashed: a random policy, ${percent(each.level)})`);
  return h("p.legend.small", series.map((each) => h("span", h("b", { style: `color:${each.colour}` }, `● ${each.name}`), random(each))));
}

function promptsAsTrained(runs) {
  const items = runs.flatMap((run) =>
    run.prompts.map(({ method, source, text }, n) =>
      h(
        "details",
        { "data-key": `prompt ${run.id} ${n}` },
        h("summary", h("b", { style: `color:${colour(run)}` }, run.name), ` · ${method} · ${source}`),
        h(".text", text.split(/⟦([^⟧]*)⟧/).map((part, place) => (place % 2 ? h("span.trained", part) : h("span.quiet", part)))),
      ),
    ),
  );
  return items.length > 0 && h("section.card.prompts", h("h2", "Prompts as trained. The underlined tokens carry loss"), items);
}

function figures(runs) {
  const axis = Object.hasOwn(AXES, view().axis) ? view().axis : "Steps";
  const shown = view().shown === "All metrics" ? "All metrics" : "Health";
  const known = [...new Set([...Object.keys(HEALTH), ...runs.flatMap((run) => Object.keys(run.curves))])];
  const keys = known.filter((key) =>
    shown === "Health" ? Object.hasOwn(HEALTH, key) || key.startsWith("reward: ") : key !== "success" && !Object.values(AXES).includes(key),
  );
  const wide = { width: Math.min(1200, innerWidth - 70), height: 250 };
  return [
    h(".bar", tabs(Object.keys(AXES), axis, (label) => go({ axis: label })), tabs(["Health", "All metrics"], shown, (label) => go({ shown: label }))),
    figure(runs, AXES[axis], "success", "Success. Lines are training, and dots are held out, with 95% intervals", wide),
    h(".figures", keys.map((key) => figure(runs, AXES[axis], key, Object.hasOwn(HEALTH, key) ? HEALTH[key] : key))),
  ];
}

function curvesTab() {
  const node = h(".stack");

  function update(all) {
    const [runs, files] = ["run", "file"].map((kind) => all.filter((each) => each.kind === kind));
    const readable = runs.filter((run) => run.curves);
    fill(node, runs.length > 0 && h(".runs", runs.map(runCard)), fileList(files), findings(all), readable.length > 0 && figures(readable), promptsAsTrained(readable));
  }

  return { node, update };
}
