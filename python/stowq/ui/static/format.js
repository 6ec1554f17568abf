// Numbers, sizes and times as people read them.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const number = (value) => Math.round(value).toLocaleString("en");
export const short = (value) => compact.format(value);
export const rate = (value) => (value < 100 ? value.toFixed(1) : number(value));
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const amount = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });
export const capital = (text) => text[0].toUpperCase() + text.slice(1);
export const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
export const moment = (time) =>
  new Date(time).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "long" });

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), units.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

// A duration that may be under a second.
export function span(seconds) {
  if (seconds < 0.9995) return `${Number((seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3))}ms`;
  return seconds < 60 ? `${Number(seconds.toFixed(1))}s` : duration(seconds);
}

export function duration(seconds) {
  if (seconds == null) return "–";
  const whole = Math.max(Math.floor(seconds), 0);
  const units = [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]];
  const index = units.findIndex(([, length]) => whole >= length);
  if (index < 0 || index === 3) return `${whole}s`;
  const [[large, largeLength], [small, smallLength]] = units.slice(index);
  const rest = Math.floor((whole % largeLength) / smallLength);
  return `${Math.floor(whole / largeLength)}${large}${rest ? ` ${rest}${small}` : ""}`;
}
