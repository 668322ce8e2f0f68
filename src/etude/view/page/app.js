// Puts the tabs on the page, and follows runs that are still training.

const POLL_MILLISECONDS = 2000;

async function start() {
  const [main, navigation, status] = [h("main"), h("div"), h("span.quiet.small", { role: "status" })];
  const parts = { Curves: curvesTab(), Diagnosis: diagnosisTab(), Episodes: episodesTab() };
  let [runs, stamps] = [null, null];

  function draw() {
    const { tab } = view();
    fill(navigation, tabs(TABS, tab, (label) => go({ tab: label })));
    if (!runs) return;
    const part = parts[chosenRun(runs) ? tab : "Curves"];
    if (main.firstChild !== part.node) fill(main, part.node);
    part.update(runs);
  }

  async function refresh() {
    try {
      const now = JSON.stringify(await source.stamps());
      if (now !== stamps) {
        [runs, stamps] = [await source.runs(), now];
        draw();
      }
      fill(status, REPORT ? "Report" : runs.some((run) => run.state === "running") && "● Live");
    } catch (error) {
      fill(status, problem(error instanceof TypeError ? "The viewer has stopped." : error));
    }
    if (!REPORT) setTimeout(refresh, POLL_MILLISECONDS);
  }

  redrawers.push(draw);
  addEventListener("hashchange", draw);
  document.body.append(h("header.top", h("h1", "Etude"), navigation, status), main);
  draw();
  refresh();
}

start();
