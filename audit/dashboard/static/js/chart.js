// Stacked bars over time. The pointer or the arrow keys read one bar.

import { fill, h, percent } from "./dom.js";
import { compact, moment, number } from "./format.js";
import { facts } from "./parts.js";

const DAY = 86400;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((step) => step * unit).find((top) => top >= value);
}

export function legend(layers) {
  return h(
    "div.row.legend",
    layers.map(({ label, tone }) => h(`span.${tone}`, label)),
  );
}

/** Layers are `{label, tone, of(bucket)}`. `urlOf(since, until)` is where a bar leads. */
export function barChart(name, buckets, seconds, layers, urlOf) {
  const top = roundUp(
    Math.max(...buckets.map((bucket) => layers.reduce((sum, { of }) => sum + of(bucket), 0))),
  );
  const label = (bucket, date) => moment(bucket.time, { date, clock: seconds < DAY, seconds: seconds < 60 });
  const tip = h("div.card.tip", { hidden: true, "aria-live": "polite" });
  let current = buckets.length - 1;

  const columns = buckets.map((bucket, index) =>
    h(
      "a.column",
      {
        href: urlOf(bucket.time, new Date(Date.parse(bucket.time) + seconds * 1000).toISOString()),
        tabindex: -1,
        "aria-hidden": "true",
        onpointerenter: () => read(index),
      },
      layers.map(
        ({ tone, of }) => of(bucket) > 0 && h(`i.${tone}`, { style: { height: percent(of(bucket), top) } }),
      ),
    ),
  );

  function read(index) {
    leave();
    current = Math.min(Math.max(index, 0), buckets.length - 1);
    columns[current].classList.add("current");
    const bucket = buckets[current];
    fill(
      tip,
      h("strong", label(bucket, true)),
      facts(layers.map(({ label, of }) => [label, number(of(bucket))])),
    );
    const early = current < buckets.length / 2;
    tip.style.left = early ? percent(current + 2, buckets.length) : "";
    tip.style.right = early ? "" : percent(buckets.length - current + 1, buckets.length);
    tip.hidden = false;
  }

  function leave() {
    columns[current].classList.remove("current");
    tip.hidden = true;
  }

  function onkeydown({ key }) {
    if (key === "ArrowLeft" || key === "ArrowRight") read(current + (key === "ArrowLeft" ? -1 : 1));
    if (key === "Enter") columns[current].click();
  }

  const ticks = [0, 1, 2, 3].map((third) => buckets[Math.round((third * (buckets.length - 1)) / 3)]);
  const access = {
    tabindex: 0,
    role: "group",
    "aria-label": `${name}. Use the arrow keys to read each bar.`,
  };
  return h(
    "div.chart",
    h(
      "div.scale",
      [top, top / 2, 0].map((value) => h("span", compact(value))),
    ),
    h(
      "div.plot",
      { ...access, onkeydown, onfocus: () => read(current), onblur: leave, onpointerleave: leave },
      columns,
      tip,
    ),
    h(
      "div.ticks",
      ticks.map((bucket) => h("span", label(bucket, seconds * buckets.length > 1.1 * DAY))),
    ),
  );
}
