// One episode, turn by turn, or two side by side.

// Past this many turns, all but a few at either end are folded.
const [LONG_EPISODE, UNFOLDED] = [12, 4];
const LEAST_FOLDED_LINES = 3;
// Only pictures that the episode itself holds, and none that can carry a script.
const PICTURE = /^data:image\/(png|jpeg|gif|webp);base64,[\w+/=]+$/;

function content(message) {
  const parts = Array.isArray(message.content) ? message.content : [message.content ?? ""];
  const calls = (message.tool_calls ?? []).map((call) => `\n${JSON.stringify(call.function ?? call)}`);
  return [...parts, ...calls].map((part) => {
    const url = part?.image_url?.url;
    if (url) return PICTURE.test(url) ? h("img", { src: url, alt: "What the agent saw" }) : `[image: ${url.slice(0, 200)}]`;
    return typeof part === "string" ? part : String(part?.text ?? JSON.stringify(part));
  });
}

// What a turn was newly shown, less the echo of the reply before it.
function news(turn) {
  return turn.continues && turn.messages[0]?.role === "assistant" ? turn.messages.slice(1) : turn.messages;
}

function advantage(turn) {
  return mean(turn.notes?.advantages ?? []);
}

function tokens(turn) {
  if (!turn.notes?.pieces.length) return turn.reply;
  const decisions = new Set(turn.decisions ?? turn.notes.trained);
  return turn.notes.pieces.map((piece, place) => {
    const trained = turn.notes.trained.indexOf(place);
    const chance = turn.logprobs && decisions.has(place) ? Math.exp(turn.logprobs[place]) : null;
    const facts = [
      !decisions.has(place) ? "no decision" : chance === null ? "not sampled" : `probability ${number(chance)}`,
      trained < 0 ? "not trained" : `trained with advantage ${number(turn.notes.advantages[trained])}`,
    ];
    const classes = `${trained < 0 ? "" : ".trained"}${decisions.has(place) ? "" : ".forced"}`;
    return h(`span.token${classes}`, { title: facts.join(", "), style: `--surprise:${1 - (chance ?? 1)}` }, piece);
  });
}

// The lines of the last thing that a turn was shown, if that is plain text.
function lastLines(turn) {
  const text = turn?.messages.at(-1)?.content;
  return typeof text === "string" ? text.split("\n") : [];
}

// A new prompt often begins as the one before did, and those lines are folded.
function messageText(message, turn, before) {
  const [lines, earlier] = [lastLines(turn), lastLines(before)];
  const same = message === turn.messages.at(-1) ? lines.findIndex((line, n) => line !== earlier[n] || n === lines.length - 1) : 0;
  if (same < LEAST_FOLDED_LINES) return content(message);
  return [h("details.quiet", h("summary.small", `${same} lines as before`), lines.slice(0, same).join("\n")), lines.slice(same).join("\n").trimStart()];
}

function turnView(turn, index, turns) {
  const earlier = turns.findIndex((other) => other.reply === turn.reply && lastLines(other).at(-1) === lastLines(turn).at(-1));
  const value = turn.notes?.value ?? null;
  const kept = turn.kept ? `, keeping ${counted(turn.kept, "message")}` : "";
  return h(
    ".turn",
    index > 0 && !turn.continues && h("p.quiet.small.fresh", `New prompt${kept}`),
    news(turn).map((message) => h(".message", h("span.role", message.role), h(".text", messageText(message, turn, turns[index - 1])))),
    h(
      ".message.reply",
      h("span.role", turn.speaker || `turn ${index + 1}`),
      h(".text", tokens(turn)),
      h(
        ".chips",
        earlier < index && h("span.chip.warn", `as in turn ${earlier + 1}`),
        turn.origin !== "sampled" && h("span.chip", turn.origin),
        ["length", "context"].includes(turn.stop) && h("span.chip.warn", "cut off"),
        turn.reward !== 0 && signed("reward", turn.reward),
        value !== null && h("span.chip", `value ${number(value)}`),
        advantage(turn) !== null && signed("advantage", advantage(turn)),
      ),
    ),
  );
}

// The turns from `start` to `end`, behind a line that lists their replies. They are drawn when it is opened.
function folded(turns, start, end, title) {
  if (start >= end) return null;
  const replies = turns.slice(start, end).map((turn) => turn.reply.slice(0, 80));
  const body = h(".episode");
  const draw = () => fill(body, replies.map((_, n) => turnView(turns[start + n], start + n, turns)));
  return h("details.fold", { ontoggle: draw }, h("summary.quiet.small", h("b", title), ` · ${replies.join(" → ")}`), body);
}

// Its first `shared` turns are those of an episode beside it.
function episodeView(run, episode, shared = 0) {
  const { turns } = episode;
  const parts = Object.entries(episode.reward_parts).filter(([name]) => name !== "reward");
  const [start, end] = turns.length - shared > LONG_EPISODE ? [shared + UNFOLDED, turns.length - UNFOLDED] : [turns.length, turns.length];
  const drawn = (from, to) => turns.slice(from, to).map((turn, n) => turnView(turn, from + n, turns));
  const title = [run.name, episode.task_id, run.kind === "run" && `step ${episode.step}`, episode.sample > 0 && `sample ${episode.sample}`];
  return h(
    "article.episode",
    h(
      "header",
      h("h2", title.filter(Boolean).join(" · ")),
      isScored(run) && h(".chips", outcome(episode), h("span.chip", episode.ending), signed("reward", episode.reward), parts.map((part) => signed(...part))),
    ),
    episode.error && problem(episode.error),
    folded(turns, 0, shared, `${counted(shared, "turn")} alike`),
    drawn(shared, start),
    folded(turns, start, end, `Turns ${start + 1} to ${end}`),
    drawn(end, turns.length),
    episode.last && h(".message", h("span.role", "end"), h(".text", episode.last)),
  );
}

// Each side is a run and an episode. They are shown from the first turn at which they part, if they do.
function sideBySide(...sides) {
  const [[, left], [, right]] = sides;
  const parting = left.turns.findIndex((turn, n) => turn.reply !== right.turns[n]?.reply);
  const shared = parting >= 0 ? parting : right.turns.length > left.turns.length ? left.turns.length : 0;
  return h(".sides", sides.map(([run, episode]) => episodeView(run, episode, shared)));
}

function tokenLegend() {
  return h(
    "p.quiet.small",
    h("span.token", { style: "--surprise:0.05" }, "likely"),
    " ",
    h("span.token", { style: "--surprise:0.95" }, "unlikely"),
    " ",
    h("span.token.forced", "forced"),
    " ",
    h("span.token.trained", "trained"),
    " Point at a token for its numbers.",
  );
}
