// Line icons on a grid of 24.

const CIRCLE = "M3 12a9 9 0 1 0 18 0a9 9 0 1 0-18 0";
const SHIELD = "M12 3l8 3v6c0 4.5-3.2 7.5-8 9c-4.8-1.5-8-4.5-8-9V6z";
const PATHS = {
  overview: "M4 20V12M10 20V4M16 20v-11M21 20H3",
  traces: "M4 5h9M8 12h12M12 19h6",
  alert: "M12 4L2.5 20h19zM12 10v4M12 17v.1",
  inbox: "M3 13l3-8h12l3 8v6H3zM3 13h5l1 3h6l1-3h5",
  file: "M6 3h8l5 5v13H6zM14 3v5h5M10 13h5M10 17h5",
  shield: SHIELD,
  verified: `${SHIELD}M8.5 12l2.5 2.5l4.5-5`,
  broken: `${SHIELD}M9.5 9.5l5 5M14.5 9.5l-5 5`,
  search: "M4 11a7 7 0 1 0 14 0a7 7 0 1 0-14 0M16 16l5 5",
  person: "M8 8a4 4 0 1 0 8 0a4 4 0 1 0-8 0M4 21c1-7 15-7 16 0",
  thought: "M9 17c0-3-3-4-3-8a6 6 0 0 1 12 0c0 4-3 5-3 8zM10 21h4",
  action: "M13 3L5 14h6l-1 7l9-11h-7z",
  result: "M6 4v7a4 4 0 0 0 4 4h10M15 10l5 5l-5 5",
  answer: "M4 5h16v12H10l-6 4z",
  clock: `${CIRCLE}M12 7v5l3 2`,
  info: `${CIRCLE}M12 11v5M12 8v.1`,
  done: `${CIRCLE}M8 12l3 3l5-6`,
  circle: CIRCLE,
  start: "M8 5l11 7l-11 7z",
  end: "M6 6h12v12H6z",
  check: "M5 13l4 4L19 7",
  cross: "M6 6l12 12M18 6L6 18",
  plus: "M12 5v14M5 12h14",
  chevron: "M9 5l7 7l-7 7",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5l5-5M5 20h14",
  theme: "M20 14A8.5 8.5 0 1 1 10 4a7 7 0 0 0 10 10z",
  leave: "M10 4H5v16h5M10 12h11M17 8l4 4l-4 4",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("class", "icon");
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  path.setAttribute("d", PATHS[name]);
  svg.append(path);
  return svg;
}
