// Formats numbers for people, and builds elements in which a string is only ever text, never HTML.

export function formatNumber(value) {
  return value == null ? "–" : String(Number(value.toPrecision(value < 100 ? 2 : 4)));
}

export function formatDuration(seconds) {
  if (seconds == null) return "–";
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${formatNumber(seconds)} s`;
}

export function formatBytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(count || 1) / 10));
  return `${formatNumber(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function formatTime(timeS, withSeconds = true) {
  return new Date(timeS * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);
}

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// These two skip a write that changes nothing, since it would clear the user's selection.
export function setText(target, text) {
  if (target.textContent !== String(text)) target.textContent = text;
}

export function setItems(list, items) {
  const unchanged = items.length === list.children.length
    && items.every((item, index) => item.isEqualNode(list.children[index]));
  if (!unchanged) list.replaceChildren(...items);
}
