// A group or a search as a tree. Episodes share a branch for as long as they saw and did the same.

function branches(episodes, depth) {
  const found = new Map();
  for (const episode of episodes.filter((each) => each.turns.length > depth)) {
    const key = JSON.stringify([episode.turns[depth].messages, episode.turns[depth].reply]);
    found.set(key, [...(found.get(key) ?? []), episode]);
  }
  return [...found.values()].sort((a, b) => mean(b.map((e) => e.reward)) - mean(a.map((e) => e.reward)));
}

function treeNode(episodes, depth, parting, open) {
  const turns = episodes.map((episode) => episode.turns[depth]);
  const known = (read) => mean(turns.map(read).filter((value) => value !== null));
  const [credit, value] = [known(advantage), known((turn) => turn.notes?.value ?? null)];
  const seen = news(turns[0]).slice(-1).flatMap(content).filter((part) => typeof part === "string").join(" ");
  const ended = episodes.filter((episode) => episode.turns.length === depth + 1);
  return h(
    `button.node${parting ? ".parting" : ""}`,
    { onclick: () => open(episodes[0]), title: `${seen}\n→ ${turns[0].reply}` },
    h("span.quiet.depth", depth + 1),
    h("span.quiet.seen", seen.split("\n").at(-1)),
    h("b", `→ ${turns[0].reply}`),
    h(
      "span.chips",
      parting && h("span.chip", `${episodes.length} × reward ${number(mean(episodes.map((e) => e.reward)))}`),
      ended.slice(0, 1).map(outcome),
      value !== null && h("span.chip", `value ${number(value)}`),
      credit !== null && signed("advantage", credit),
    ),
  );
}

function subtree(forks, depth, open) {
  const items = forks.map((episodes) => {
    const nodes = [treeNode(episodes, depth, forks.length > 1, open)];
    let [next, at] = [branches(episodes, depth + 1), depth + 1];
    for (; next.length === 1; next = branches(next[0], ++at)) nodes.push(treeNode(next[0], at, false, open));
    // A long stretch in which nothing parts is folded.
    const middle = nodes.length > 4 ? nodes.splice(1, nodes.length - 2) : null;
    const fold = middle && h("details", h("summary.quiet.small", `${middle.length} more turns`), middle);
    return h("li", nodes[0], fold, nodes.slice(1), next.length > 0 && subtree(next, at, open));
  });
  return h("ul.tree", items);
}

function treeView(run, group, open) {
  const note = `${counted(group.length, "episode")} of ${group[0].task_id} in ${run.name}. Where they part, the best branch comes first. Numbers are means over a branch.`;
  return [h("p.quiet.small", note), subtree(branches(group, 0), 0, open)];
}
