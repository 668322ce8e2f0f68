// What is shown lives in the address, so that it can be reloaded, gone back to and shared.

const TABS = ["Curves", "Diagnosis", "Episodes"];
const redrawers = [];

function view() {
  const [name, query] = location.hash.slice(1).split(/\?(.*)/s);
  const tab = TABS.find((label) => label.toLowerCase() === name) ?? TABS[0];
  return { ...Object.fromEntries(new URLSearchParams(query)), tab };
}

function addressOf(changes) {
  const { tab, ...rest } = { ...view(), ...changes };
  const query = new URLSearchParams(Object.entries(rest).filter(([, value]) => value !== "")).toString();
  return `#${tab.toLowerCase()}${query && "?"}${query}`;
}

// With `replace`, going back skips the view that is left.
function go(changes, replace = false) {
  const address = addressOf(changes);
  if (address !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", address);
  redrawers.forEach((redraw) => redraw());
}

// The changes that open one held-out episode among those of its evaluation.
function heldOutEpisode(run, step, row) {
  return { tab: "Episodes", run, split: "test", step, outcome: "", task: "", text: "", open: `${step}/${row}`, way: "" };
}

// The run that the address names, or else the first that has episodes to show.
function chosenRun(runs) {
  const readable = runs.filter((run) => run.state !== "unreadable");
  return readable.find((run) => run.id === view().run) ?? readable[0];
}
