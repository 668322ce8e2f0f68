// The third tab: a search of one run's episodes, and three ways to look at one of them.

const WAYS = ["Episode", "Tree", "Before and after"];
const FILTERS = ["split", "outcome", "step", "task", "text"];
// A live run's list is read again down to its last entry, but for at most this many pages.
const MOST_PAGES = 20;

function episodesTab() {
  const input = (name, placeholder, more) => h("input", { name, placeholder, "aria-label": name, ...more });
  const form = h(
    "form.filters",
    { oninput: filter, onsubmit: (event) => event.preventDefault() },
    select("run", []),
    select("split", [["train", "Training"], ["test", "Held out"]]),
    select("outcome", [["", "Any outcome"], ["success", "Successes"], ["failure", "Failures"], ["fault", "Faults"]]),
    input("step", "Step", { type: "number", min: 0 }),
    input("task", "Task's whole id"),
    input("text", "Text", { type: "search" }),
  );
  const [list, foot, pane] = [h(".list"), h("div.quiet.small"), h(".pane")];
  // `asked`, `stamp` and `drawn` say what the list and the pane were made from.
  const state = { run: null, query: {}, entries: [], searches: 0, asked: "", stamp: "", drawn: "" };
  const keyOf = (entry) => `${entry.step}/${entry.row}`;

  function filter({ target }) {
    go({ run: state.run.id, [target.name]: target.value, open: "" }, target.tagName === "INPUT");
  }

  function update(runs) {
    const run = (state.run = chosenRun(runs));
    const given = Object.fromEntries(FILTERS.map((name) => [name, view()[name] ?? ""]));
    const isFile = run.kind === "file";
    state.query = isFile ? { ...given, split: "test", step: "" } : { ...given, split: given.split || "train" };
    setOptions(form.elements.run, runOptions(runs), run.id);
    for (const name of FILTERS) if (form.elements[name].value !== state.query[name]) form.elements[name].value = state.query[name];
    form.elements.split.hidden = form.elements.step.hidden = isFile;
    const asked = JSON.stringify([run.id, state.query]);
    if (asked !== state.asked) state.entries = [];
    if (asked !== state.asked || run.stamp !== state.stamp) search([], {}, state.entries.at(-1));
    Object.assign(state, { asked, stamp: run.stamp });
    if (!view().open && state.entries.length) return go({ run: run.id, open: keyOf(state.entries[0]) }, true);
    drawList();
    drawPane();
  }

  // Adds to `found` from the place `more` on, until it has something new that reaches as far back as `last`.
  async function search(found, more, last) {
    const [turn, known, problems] = [++state.searches, found.length, []];
    const reached = (entry) => !last || entry.step < last.step || (entry.step === last.step && entry.row >= last.row);
    if (!last) fill(foot, h("p", "Searching…"));
    try {
      for (let pages = 0; more && !(found.length > known && (reached(found.at(-1)) || pages >= MOST_PAGES)); pages++) {
        const page = await source.search(state.run.id, { ...state.query, ...more });
        if (turn !== state.searches) return;
        [found, more] = [[...found, ...page.episodes], page.more];
        problems.push(...page.problems);
      }
    } catch (error) {
      if (turn === state.searches) fill(foot, problem(error));
      return;
    }
    state.entries = found;
    const end = h("p", !found.length && "No episode matches. ", REPORT && ONLY_A_SAMPLE);
    fill(foot, more ? h("button", { onclick: () => search(found, more) }, "More") : end, problems.slice(0, 3).map(problem));
    if (view().tab === "Episodes") go({}, true);
  }

  function drawList() {
    const [open, scrolled] = [view().open, list.scrollTop];
    const rows = state.entries.map((entry) => {
      const place = state.run.kind === "run" && `step ${entry.step}`;
      const facts = [place, entry.sample > 0 && `sample ${entry.sample}`, counted(entry.length, "turn"), isScored(state.run) && `reward ${number(entry.reward)}`];
      return h(
        "button.entry",
        { "data-key": keyOf(entry), "aria-pressed": keyOf(entry) === open, onclick: () => go({ open: keyOf(entry) }) },
        h("b", entry.task_id),
        isScored(state.run) && outcome(entry),
        h("span.quiet.small", facts.filter(Boolean).join(" · ")),
      );
    });
    fill(list, rows).scrollTop = scrolled;
  }

  async function drawPane() {
    const [{ run, query }, { open = "" }] = [state, view()];
    const way = WAYS.includes(view().way) ? view().way : WAYS[0];
    const drawn = JSON.stringify([run.id, query.split, open, way, way === WAYS[2] && run.held_out?.length]);
    if (drawn === state.drawn) return;
    state.drawn = drawn;
    if (!open) return fill(pane);
    const [step, row] = open.split("/").map(Number);
    const body = await bodyOf(run, { split: query.split, step, row }, way).catch(problem);
    const bar = h(".bar", tabs(WAYS, way, (label) => go({ way: label })), way !== "Tree" && tokenLegend());
    if (drawn === state.drawn) fill(pane, bar, body);
  }

  async function bodyOf(run, place, way) {
    if (way === "Episode") return episodeView(run, await episodeAt(run.id, place));
    if (way === "Tree") return treeView(run, await source.group(run.id, place), (episode) => go({ open: keyOf(episode), way: "" }));
    if (!(run.held_out?.length > 1)) return h("p.quiet", "This needs a run with two evaluations.");
    // Each evaluation of a run plays the same tasks and samples, in the same order.
    const row = place.split === "test" ? place.row : 0;
    const sides = await Promise.all([run.held_out[0], run.held_out.at(-1)].map(({ step }) => episodeAt(run.id, { split: "test", step, row })));
    const note = "Only held-out tasks are played both before and after. This is the first: list them to pick another.";
    return [place.split !== "test" && h("p.quiet.small", note), sideBySide([run, sides[0]], [run, sides[1]])];
  }

  return { node: h(".browser", h("section.card.finder", form, list, foot), h("section.card", pane)), update };
}
