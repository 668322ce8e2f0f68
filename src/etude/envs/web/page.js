// Runs in a MiniWoB page. Takes an action, if one is given, and returns the page as a list of elements.
const [verb, ref, text] = arguments;
const target = core.previousDOMInfo[ref];
if (verb === "click") {
  core.elementClick(ref);
} else if (verb === "point") {
  const place = { clientX: ref[0], clientY: ref[1], bubbles: true, cancelable: true };
  const element = document.elementFromPoint(...ref);
  element?.focus();
  for (const name of ["mousedown", "mouseup", "click"]) element?.dispatchEvent(new MouseEvent(name, place));
} else if (verb === "keys") {
  document.execCommand("insertText", false, text);
} else if (verb === "type" || verb === "select") {
  target.focus();
  if (verb === "type") target.value = text;
  else target.selectedIndex = [...target.options].findIndex((option) => option.text.trim() === text);
  for (const name of ["keydown", "input", "keyup", "change"]) {
    target.dispatchEvent(new Event(name, { bubbles: true }));
  }
}
const elements = [];
function visit(node) {
  const element = core.previousDOMInfo[node.ref];
  const select = node.tag === "SELECT";
  if (node.children.length && !select) return node.children.forEach(visit);
  const typed = /^(TEXTAREA|INPUT_(text|password|number|search|email|date|time))$/.test(node.tag);
  const label = node.text || "";
  const classes = typeof node.classes === "string" ? node.classes : "";
  if (!label && !node.id && !classes && !/^(INPUT|TEXTAREA|SELECT|BUTTON)/.test(node.tag)) return;
  elements.push({
    ref: node.ref,
    tag: node.tag.toLowerCase().replace("input_", ""),
    text: label,
    name: label ? "" : node.id || classes,
    value: select ? element.value : (node.value ?? null),
    typed: typed && !element.readOnly && !element.disabled,
    box: [node.left, node.top, node.left + node.width, node.top + node.height],
    focused: element === document.activeElement,
    options: select ? [...element.options].map((option) => option.text.trim()) : [],
  });
}
if (!WOB_DONE_GLOBAL) visit(core.getDOMInfo());
return { goal: core.getUtterance(), elements, done: WOB_DONE_GLOBAL, reward: WOB_RAW_REWARD_GLOBAL };
