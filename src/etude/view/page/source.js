// The page's data: from the server, or from the report itself.

const TOKEN = new URLSearchParams(location.search).get("token");
const REPORT = JSON.parse(document.getElementById("data").textContent);
const ONLY_A_SAMPLE = "A report holds a sample of the episodes.";
// Keys of a message whose values are not what anyone wrote.
const NOT_TEXT = ["role", "type", "id", "tool_call_id", "images", "image_url"];

async function ask(route, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== "" && value !== null && value !== undefined);
  const response = await fetch(`/api/${route}?${new URLSearchParams(given)}`, { headers: { Authorization: `Bearer ${TOKEN}` } });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function written(value) {
  if (typeof value !== "object") return [String(value)];
  return Object.entries(value ?? {}).flatMap(([key, item]) => (NOT_TEXT.includes(key) ? [] : written(item)));
}

function matches(episode, { split, step = "", task = "", outcome = "", text = "" }) {
  const kind = episode.fault ? "fault" : episode.success ? "success" : "failure";
  const texts = () => written([episode.turns.map((turn) => [turn.messages, turn.reply]), episode.last, episode.error]);
  return (
    episode.split === split &&
    (step === "" || episode.step === +step) &&
    (!task || episode.task_id === task) &&
    (!outcome || outcome === kind) &&
    (!text || texts().some((each) => each.toLowerCase().includes(text.toLowerCase())))
  );
}

const reported = (run) => REPORT.find((each) => each.overview.id === run);

const source = REPORT
  ? {
      stamps: async () => [],
      runs: async () => REPORT.map((run) => run.overview),
      search: async (run, query) => ({ episodes: reported(run).episodes.filter((e) => matches(e, query)), problems: [], more: null }),
      async group(run, { split, step, row }) {
        const ofStep = reported(run).episodes.filter((e) => matches(e, { split, step }));
        const [own, key] = [ofStep.find((e) => e.row === row), split === "train" ? "group" : "task_id"];
        if (!own) throw new Error(`${ONLY_A_SAMPLE} This one is not among them.`);
        return ofStep.filter((e) => e[key] === own[key]);
      },
      async diagnosis(run) {
        if (!reported(run).diagnosis) throw new Error("This evaluation could not be read.");
        return reported(run).diagnosis;
      },
    }
  : {
      stamps: () => ask("stamps"),
      runs: () => ask("runs"),
      search: (run, query) => ask("episodes", { run, ...query }),
      group: (run, { split, step, row }) => ask("group", { run, split, step, row }),
      diagnosis: (run, query) => ask("diagnosis", { run, ...query }),
    };

async function episodeAt(run, place) {
  return (await source.group(run, place)).find((episode) => episode.row === place.row);
}
