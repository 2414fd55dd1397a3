// Numbers and times as people read them. Times are in the browser's zone.

const NUMBER = new Intl.NumberFormat();
const COMPACT = new Intl.NumberFormat(undefined, { notation: "compact", maximumFractionDigits: 1 });
const RELATIVE = new Intl.RelativeTimeFormat("en", { numeric: "auto" });
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];

export const number = (value) => NUMBER.format(value);
export const compact = (value) => COMPACT.format(value);

export function counted(value, noun, plural = `${noun}s`) {
  return `${number(value)} ${value === 1 ? noun : plural}`;
}

export function duration(seconds) {
  const size = Math.abs(seconds);
  if (size < 0.01) return `${(seconds * 1000).toFixed(1)} ms`;
  if (size < 1) return `${Math.round(seconds * 1000)} ms`;
  if (size < 100) return `${seconds.toFixed(size < 10 ? 2 : 1)} s`;
  const [count, large, small] =
    size < 3600 ? [Math.round(size), "m", "s"] : [Math.round(size / 60), "h", "m"];
  return `${seconds < 0 ? "-" : ""}${Math.floor(count / 60)}${large} ${count % 60}${small}`;
}

export function moment(time, { date = true, clock = true, seconds = true } = {}) {
  const at = new Date(time);
  const year = at.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return at.toLocaleString(undefined, {
    ...(date && { year, month: "short", day: "numeric" }),
    ...(clock && {
      hour: "2-digit",
      minute: "2-digit",
      second: seconds ? "2-digit" : undefined,
      hourCycle: "h23",
    }),
  });
}

export function relative(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, length]) => Math.abs(seconds) >= length) ?? UNITS.at(-1);
  return RELATIVE.format(Math.round(seconds / size), unit);
}

export function sentence(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
