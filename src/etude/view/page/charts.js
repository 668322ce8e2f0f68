// A line chart. A series has `points` of [x, y], held-out `marks` of [x, y, low, high], and perhaps a `level`.

// A mark is read when the pointer is within this many units of it.
const MARK_REACH = 8;

function ticks(low, high, count) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= rough);
  const first = Math.ceil(low / step - 1e-9);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, n) => (first + n) * step);
}

function chart(series, { share = false, width = 340, height = 170 }) {
  const all = series.flatMap((each) => [...each.points, ...each.marks]);
  const right = Math.max(1, ...all.map(([x]) => x));
  let [low, high] = share ? [0, 1] : [Math.min(0, ...all.map((p) => p[1])), Math.max(0, ...all.map((p) => p[1]))];
  if (high - low < 1e-12) high = low + 1;
  const X = (x) => 46 + ((width - 62) * x) / right;
  const Y = (y) => height - 22 - ((height - 32) * (y - low)) / (high - low);
  const show = share ? percent : number;
  const cursor = h("line.cursor", { y1: Y(low), y2: Y(high), visibility: "hidden" });
  const reading = h(".reading");

  function point(event) {
    const box = picture.getBoundingClientRect();
    const at = ((event.clientX - box.left) * width) / box.width;
    const nearest = (points) => points.reduce((a, b) => (Math.abs(X(b[0]) - at) < Math.abs(X(a[0]) - at) ? b : a));
    for (const [name, value] of [["x1", at], ["x2", at], ["visibility", "visible"]]) cursor.setAttribute(name, value);
    const read = (each) => {
      const mark = each.marks.length && nearest(each.marks);
      if (mark && (!each.points.length || Math.abs(X(mark[0]) - at) <= MARK_REACH)) {
        return `held out ${show(mark[1])} (${interval(mark.slice(2))}) at ${number(mark[0])}`;
      }
      const [x, y] = nearest(each.points);
      return `${show(y)} at ${number(x)}`;
    };
    const drawn = series.filter((each) => each.points.length || each.marks.length);
    fill(reading, drawn.map((each) => h("span", { style: `color:${each.colour}` }, series.length > 1 && `${each.name}: `, read(each))));
  }

  function leave() {
    cursor.setAttribute("visibility", "hidden");
    fill(reading);
  }

  const picture = h(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", onmousemove: point, onmouseleave: leave },
    ticks(low, high, 5).map((y) => [
      h("line.grid", { x1: X(0), x2: X(right), y1: Y(y), y2: Y(y) }),
      h("text", { x: X(0) - 7, y: Y(y) + 4, "text-anchor": "end" }, show(y)),
    ]),
    ticks(0, right, Math.min(width / 70, right)).map((x) =>
      h("text", { x: X(x), y: height - 5, "text-anchor": "middle" }, number(x)),
    ),
    series.map((each) =>
      h(
        "g",
        { style: `color:${each.colour}` },
        each.level !== null && h("line.level", { x1: X(0), x2: X(right), y1: Y(each.level), y2: Y(each.level) }),
        h("path.curve", { d: each.points.map(([x, y], n) => `${n ? "L" : "M"}${X(x)} ${Y(y)}${n ? "" : "h0"}`).join("") }),
        each.marks.map(([x, y, bottom, top]) => [
          h("path.interval", { d: `M${X(x) - 4} ${Y(bottom)}h8m-4 0V${Y(top)}m-4 0h8` }),
          h("circle", { cx: X(x), cy: Y(y), r: 4 }),
        ]),
      ),
    ),
    cursor,
  );
  return [picture, reading];
}
