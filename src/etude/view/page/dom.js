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

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function tabs(labels, chosen, choose) {
  const buttons = labels.map((label) =>
    h("button", { "aria-pressed": label === chosen, onclick: () => press(label) }, label),
  );
  function press(label) {
    buttons.forEach((button) => button.setAttribute("aria-pressed", button.textContent === label));
    choose(label);
  }
  return h("nav.tabs", buttons);
}

const colour = (run) => `var(--run${run % 8})`;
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
  const [kind, word] = episode.success ? ["good", "success"] : fault ? ["warn", "fault"] : ["bad", "failure"];
  return h(`span.chip.${kind}`, word);
}
