// Puts the tabs on the page, and follows runs that are still training.

const POLL_MILLISECONDS = 2000;

async function start() {
  const [main, status] = [h("main"), h("span.quiet.small")];
  let [runs, tab, browser] = [[], location.hash === "#episodes" ? "Episodes" : "Curves", null];

  function draw() {
    fill(main, tab === "Curves" ? curvesTab(runs, draw) : (browser ??= episodesTab(() => runs)));
  }

  function choose(label) {
    [tab, location.hash] = [label, label.toLowerCase()];
    draw();
  }

  async function refresh() {
    try {
      const stamps = runs.length && (await ask("stamps"));
      if (!stamps || stamps.some((stamp, index) => stamp !== runs[index].stamp)) {
        const first = !runs.length;
        runs = await source.runs();
        if (first || tab === "Curves") draw();
      }
      fill(status, REPORT ? "Report" : runs.some((run) => run.state === "running") && "● Live");
    } catch (error) {
      fill(status, problem(error instanceof TypeError ? "The viewer has stopped." : error));
    }
    if (!REPORT) setTimeout(refresh, POLL_MILLISECONDS);
  }

  document.body.append(h("header.top", h("h1", "Etude"), tabs(["Curves", "Episodes"], tab, choose), status), main);
  refresh();
}

start();
