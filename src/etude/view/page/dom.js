"use strict";
// Text reaches the page only as text nodes: nothing here or elsewhere parses markup.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "text"]);

function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  if (attributes?.constructor !== Object) [children, attributes] = [[attributes, ...children], {}];
  if (classes.length) node.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

const CONTROLS = "a, button, summary";
const identity = (node) => `${node.tagName} ${node.dataset.key ?? node.getAttribute("href") ?? node.textContent}`;

// What was focused, unfolded or scrolled among the old children is so among the new ones.
function fill(node, ...children) {
  const all = (selector) => (node.isConnected ? [...node.querySelectorAll(selector)] : []);
  const place = all(CONTROLS).indexOf(document.activeElement);
  const focused = place >= 0 && identity(document.activeElement);
  const kept = new Map(all("details[data-key], .list[data-key]").map((old) => [identity(old), [old.open, old.scrollTop]]));
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  for (const each of all("details[data-key], .list[data-key]")) if (kept.has(identity(each))) [each.open, each.scrollTop] = kept.get(identity(each));
  if (focused) (all(CONTROLS).find((each) => identity(each) === focused) ?? all(CONTROLS)[place])?.focus({ preventScroll: true });
  return node;
}

function tabs(labels, chosen, choose) {
  return h("nav.tabs", labels.map((label) => h("button", { "aria-pressed": label === chosen, onclick: () => choose(label) }, label)));
}

function select(name, options) {
  return setOptions(h("select", { name, "aria-label": name }), options, options[0]?.[0]);
}

// The same options are left alone, so that an open menu stays open.
function setOptions(menu, options, chosen) {
  if (JSON.stringify(options) !== menu.dataset.options) fill(menu, options.map(([value, label]) => h("option", { value }, label)));
  menu.dataset.options = JSON.stringify(options);
  menu.value = chosen;
  return menu;
}

const link = (changes, text) => h("a", { href: addressOf(changes) }, text);
const runOptions = (runs) => runs.filter((run) => run.state !== "unreadable").map((run) => [run.id, run.name]);
const isScored = (run) => run.is_scored !== false;
const colour = (run) => `var(--run${run.number % 8})`;
const interval = (bounds) => bounds.map(percent).join(" to ");
const percent = (share) => (share === null ? "-" : `${+(100 * share).toFixed(1)}%`);
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : null);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const problem = (error) => h("p.problem", error.message ?? error);

function number(value) {
  if (value === null) return "-";
  if (value && Math.abs(value) < 1e-3) return value.toExponential(1);
  return Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : `${+value.toPrecision(3)}`;
}

function signed(label, value) {
  const kind = Math.abs(value) < 1e-9 ? "" : value > 0 ? ".good" : ".bad";
  return h(`span.chip${kind}`, `${label} ${value > 0 ? "+" : ""}${number(value)}`);
}

function outcome(episode) {
  const fault = /error|timeout/.test(episode.ending);
  const [kind, word] = fault ? ["warn", "fault"] : episode.success ? ["good", "success"] : ["bad", "failure"];
  return h(`span.chip.${kind}`, word);
}
