// Numbers as people read them, and elements whose text is only ever text.

export function number(value) {
  return value == null ? "–" : String(Number(value.toPrecision(value < 100 ? 2 : 4)));
}

export function duration(seconds) {
  if (seconds == null) return "–";
  return seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${number(seconds)} s`;
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(count || 1) / 10));
  return `${number(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function clock(timeS, withSeconds = true) {
  return new Date(timeS * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);
}

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Writing the same text again would clear a selection that someone is about to copy.
export function setText(target, text) {
  if (target.textContent !== String(text)) target.textContent = text;
}

export function setItems(list, items) {
  const same = items.length === list.children.length
    && items.every((item, index) => item.isEqualNode(list.children[index]));
  if (!same) list.replaceChildren(...items);
}
