// The second tab: which tasks of an evaluation fail and why, and where another evaluation differs.

// Of each status in the map, and of the tasks that differ.
const MOST_TASKS = 300;

function failureGroups(run, step, { failures, episodes }) {
  const items = failures.map((group) =>
    h(
      "li",
      h("b.count", group.count),
      h(
        "div",
        h("h3", group.title),
        h(".meter", h("i", { style: `width:${(100 * group.count) / episodes}%` })),
        h("p", link(heldOutEpisode(run.id, step, group.rows[0]), group.task), `: ${group.example}`),
        h("p.quiet.small", `Try: ${group.advice}`),
      ),
    ),
  );
  return h("section.card.failures", h("h2", "How episodes failed"), items.length ? h("ul", items) : h("p.quiet", "None did."));
}

function fieldTable({ name, values, separates }, place) {
  const rows = values.map(({ value, tasks, success, success_interval: [low, high] }) =>
    h(
      "tr",
      h("th", value || "(none)"),
      h("td.scale", h(".meter", h("i", { style: `margin-left:${100 * low}%;width:${100 * (high - low)}%` }), h("b", { style: `left:${100 * success}%` }))),
      h("td", percent(success)),
      h("td.quiet.small", `${counted(tasks, "task")}, ${interval([low, high])}`),
    ),
  );
  const verdict = separates ? h("span.chip.warn", "separates failure from success") : h("span.chip", "within noise");
  return h("details", { open: separates || place === 0 ? "" : null, "data-key": `field ${name}` }, h("summary", h("b", name), " ", verdict), h("table", rows));
}

function fieldTables({ fields }) {
  const none = h("p.quiet", "The tasks have no field with a few values, such as a kind or a source.");
  return h("section.card.fields", h("h2", "Success by field, with 95% intervals"), fields.length ? fields.map(fieldTable) : none);
}

function taskMap(run, { steps, counts, tasks }) {
  const cell = (task, n) =>
    h("a", {
      href: addressOf(heldOutEpisode(run.id, steps[n], task.rows[n])),
      title: `${task.task} at step ${steps[n]}: ${percent(task.success[n])}`,
      tabindex: n === steps.length - 1 ? null : -1,
      style: `--success:${task.success[n]}`,
    });
  const blocks = Object.entries(counts).map(([status, count]) => {
    const own = tasks.filter((task) => task.status === status).slice(0, MOST_TASKS);
    return h(
      ".status",
      h("h3", `${count} ${status}`, count > own.length && h("span.quiet.small", ` (the first ${own.length})`)),
      h(".columns", h(".steps.quiet", steps.map((step) => h("span", step))), own.map((task) => h(".task", steps.map((_, n) => cell(task, n))))),
    );
  });
  return h("section.card.map", h("h2", "Tasks against steps. A column is a task, and green is success"), h(".statuses", blocks));
}

function differenceList(ours, theirs, { paired_tasks: paired, better, worse, tasks }) {
  const sides = h(".pane");
  const chosen = tasks.find((each) => String(each.ours.row) === view().pair) ?? tasks[0];
  const shown = tasks.length > MOST_TASKS ? [...tasks.slice(0, MOST_TASKS / 2), ...tasks.slice(-MOST_TASKS / 2)] : tasks;
  const rows = shown.map((each) =>
    h(
      "button.entry",
      { "data-key": each.ours.row, "aria-pressed": each === chosen, onclick: () => go({ pair: each.ours.row }) },
      h("b", each.task),
      each.ours.success > each.theirs.success ? h("span.chip.good", "better") : h("span.chip.bad", "worse"),
      h("span.quiet.small", `${percent(each.theirs.success)} → ${percent(each.ours.success)}, from turn ${each.shared_turns + 1}`),
    ),
  );
  if (chosen) {
    const side = async ({ run, step }, { row }) => [run, await episodeAt(run.id, { split: "test", step, row })];
    Promise.all([side(theirs, chosen.theirs), side(ours, chosen.ours)]).then((both) => fill(sides, sideBySide(...both)), (error) => fill(sides, problem(error)));
  }
  const title = `Against ${theirs.label}: of ${counted(paired, "task")} in common, ${better} went better and ${worse} worse`;
  return h("section.card.differences", h("h2", title), chosen && h(".browser", h(".list", { "data-key": "differences" }, rows), sides));
}

// Every evaluation that can be diagnosed. A report has only each run's last, against its first.
function evaluationsOf(runs) {
  return runs.flatMap((run) => {
    const steps = run.kind === "file" ? (run.is_scored ? [0] : []) : (run.held_out ?? []).map((result) => result.step);
    return steps.map((step) => ({ run, step, key: `${run.id}/${step}`, label: run.kind === "file" ? run.name : `${run.name}, step ${step}` }));
  });
}

function diagnosisTab() {
  const [runMenu, stepMenu, againstMenu] = ["run", "of", "against"].map((name) => select(name, []));
  const form = h("form.filters.menus", { oninput: choose }, h("label", "Run", runMenu), h("label", "Evaluation", stepMenu), h("label", "Against", againstMenu));
  const body = h(".stack");
  const state = { asked: "", answer: null, drawn: "" };

  function choose({ target }) {
    go({ ...(target === runMenu ? { of: "", against: "", open: "" } : {}), [target.name]: target.value, pair: "" });
  }

  async function update(runs) {
    const [run, all] = [chosenRun(runs), evaluationsOf(runs)];
    const own = all.filter((each) => each.run === run);
    const offered = REPORT ? own.slice(-1) : own;
    const ours = offered.find((each) => String(each.step) === view().of) ?? own.at(-1);
    const others = (REPORT ? own.slice(0, 1) : all).filter((each) => each !== ours);
    const theirs = others.find((each) => each.key === view().against) ?? (view().against === "none" || own[0] === ours ? null : own[0]);
    setOptions(runMenu, runOptions(runs), run.id);
    setOptions(stepMenu, offered.map(({ step }) => [step, run.kind === "file" ? "The whole file" : `Step ${step}`]), ours?.step);
    setOptions(againstMenu, [["none", "Nothing"], ...others.map(({ key, label }) => [key, label])], theirs?.key ?? "none");

    const asked = JSON.stringify([ours?.key, theirs?.key, run.kind === "file" ? run.stamp : run.held_out]);
    const drawn = JSON.stringify([asked, location.hash]);
    if (drawn === state.drawn) return;
    state.drawn = drawn;
    if (!ours) return fill(body, h("p.card.quiet", run.kind === "file" ? "These chats have no reward or label." : "This run has no evaluation. etude eval makes one."));
    if (asked !== state.asked) {
      Object.assign(state, { asked, answer: source.diagnosis(run.id, { step: ours.step, against: theirs?.run.id, against_step: theirs?.step }) });
    }
    const parts = await state.answer.then((found) => sections(found, ours, theirs), problem);
    if (drawn === state.drawn) fill(body, parts);
  }

  function sections(found, ours, theirs) {
    return [
      h("p.headline", h("b", percent(found.success)), h("span.quiet", ` of ${counted(found.episodes, "episode")} succeeded in ${ours.label}`)),
      h(".sides", failureGroups(ours.run, ours.step, found), fieldTables(found)),
      found.task_map && taskMap(ours.run, found.task_map),
      theirs && found.differences && differenceList(ours, theirs, found.differences),
    ];
  }

  return { node: h(".stack", form, body), update };
}
