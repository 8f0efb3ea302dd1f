// Polls the autoscaler, and keeps a card for each service that is shown.

import { setText } from "./format.js";
import { ServiceCard } from "./service.js";

const POLL_MS = 1000;
const MOST_CARDS = 10;
const [filter, span, theme, link, more] = ["filter", "span", "theme", "link", "more"].map((id) => document.getElementById(id));
const cards = new Map();

async function read(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(10_000) });
  return response.ok ? response.json() : null;
}

async function refresh() {
  const services = await read("status");
  if (!services) throw new Error("it is starting");
  const wanted = filter.value.trim().toLowerCase();
  const matching = services
    .map((service) => [`${service.namespace}/${service.name}`, service])
    .filter(([key, service]) => `${key} ${service.served_name}`.toLowerCase().includes(wanted));
  const shown = new Map(matching.slice(0, MOST_CARDS));
  filter.hidden = services.length < 2 && !wanted;
  const hidden = matching.length - shown.size;
  setText(more, hidden ? `${hidden} more; filter by name to see them.` : shown.size ? "" : "No services.");

  for (const [key, card] of cards) {
    if (!shown.has(key)) {
      card.remove();
      cards.delete(key);
    }
  }
  await Promise.all([...shown].map(async ([key, service]) => {
    if (!cards.has(key)) cards.set(key, new ServiceCard(document.querySelector("main"), key, service));
    cards.get(key).showStatus(service);
    const history = await read(`history/${key}?seconds=${span.value}`);
    if (history) cards.get(key)?.showHistory(history);
  }));
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
    setText(link, "");
  } catch (error) {
    setText(link, `No answer from the autoscaler (${error.message}); trying again.`);
  }
  document.body.classList.toggle("stale", Boolean(link.textContent));
  setTimeout(poll, POLL_MS);
}

function setTheme(name) {
  if (name) document.documentElement.dataset.theme = localStorage.theme = name;
}

theme.addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? system) === "dark" ? "light" : "dark");
});
for (const [control, event] of [[theme, "click"], [filter, "input"], [span, "change"]]) {
  control.addEventListener(event, () => refresh().catch(() => {}));  // the next poll reports it
}
setTheme(localStorage.theme);
poll();
