// The small plots. The right edge is now, and the left is as far back as the host remembers.

const PLOT = { width: 600, height: 100, headroom: 12, leastSeconds: 60 };

/** `values` has one number for each step of `timeline`; `marks` are `{ secondsAgo, outcome, label }`. */
function plot({ name, label, now, unit, values, timeline, marks }) {
  const step = timeline.stepSeconds;
  const known = (values.length - 1) * step + timeline.lastStepSeconds;
  const span = Math.max(known, PLOT.leastSeconds);
  const peak = Math.max(...values);
  const x = (secondsAgo) => Math.round(PLOT.width * (1 - Math.max(secondsAgo, 0) / span));
  const y = (value) => Math.floor(PLOT.height - (peak && (value / peak) * (PLOT.height - PLOT.headroom)));
  const segment = (value, index) => (value === values[index + 1] ? "" : `V${y(value)}H${x(known - (index + 1) * step)}`);
  const steps = values.map(segment).join("");
  const shown = marks.filter((mark) => mark.secondsAgo <= span);
  const description = [`${label} over the last ${duration(span)}: at most ${number(peak)}${unit}`]
    .concat(shown.map((mark) => mark.label))
    .join("; ");

  return h(`figure.plot.${name}.${peak ? "active" : "flat"}`, {},
    h("figcaption", {}, h("span", {}, label), h("b", {}, `${number(now)}${unit}`)),
    h("svg", { viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, preserveAspectRatio: "none", role: "img", "aria-label": description },
      h("path.area", { d: `M${x(known)} ${PLOT.height}${steps}V${PLOT.height}Z` }),
      h("path.edge", { d: `M${x(known)} ${y(values[0])}${steps}` }),
      shown.map(({ secondsAgo, outcome, label }) =>
        h(`line.mark.${outcome}`, { x1: x(secondsAgo), x2: x(secondsAgo), y1: 0, y2: PLOT.height }, h("title", {}, label)))),
    h("p.axis", { "aria-hidden": true }, h("span", {}, `last ${duration(span)}`), h("span", {}, `peak ${number(peak)}${unit}`)));
}

function plots(controller, marks) {
  const { timeline } = controller;
  const perSecond = (counts) => counts.map((amount) => amount / timeline.stepSeconds);
  return [
    { name: "syncs", label: "Syncs", now: controller.syncsPerSecond, unit: "/s", values: perSecond(timeline.syncs) },
    { name: "errors", label: "Errors", now: controller.errorsPerSecond, unit: "/s", values: perSecond(timeline.errors) },
    { name: "depth", label: "Queue depth", now: controller.queueDepth, unit: "", values: timeline.queueDepth },
  ].map((series) => plot({ ...series, timeline, marks }));
}
