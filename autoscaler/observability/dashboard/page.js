// Polls the autoscaler, and keeps a card for each service that is shown.

import { setText } from "./format.js";
import { ServiceCard } from "./service.js";

const POLL_MS = 1000;
const MAX_CARDS = 10;
const filterInput = document.getElementById("filter");
const timeRange = document.getElementById("time-range");
const themeButton = document.getElementById("theme");
const connectionError = document.getElementById("link");
const footer = document.getElementById("more");
const cards = new Map();

async function fetchJson(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(10_000) });
  return response.ok ? response.json() : null;
}

function footerText(shownCount, hiddenCount) {
  if (hiddenCount) return `${hiddenCount} more; filter by name to see them.`;
  return shownCount ? "" : "No services.";
}

async function refresh() {
  const services = await fetchJson("status");
  if (!services) throw new Error("it is starting");
  const query = filterInput.value.trim().toLowerCase();
  const matching = services
    .map((service) => [`${service.namespace}/${service.name}`, service])
    .filter(([key, service]) => `${key} ${service.served_name}`.toLowerCase().includes(query));
  const shown = new Map(matching.slice(0, MAX_CARDS));
  filterInput.hidden = services.length < 2 && !query;
  setText(footer, footerText(shown.size, matching.length - shown.size));

  for (const [key, card] of cards) {
    if (!shown.has(key)) {
      card.remove();
      cards.delete(key);
    }
  }
  await Promise.all([...shown].map(async ([key, service]) => {
    if (!cards.has(key)) cards.set(key, new ServiceCard(document.querySelector("main"), key, service));
    cards.get(key).showStatus(service);
    const history = await fetchJson(`history/${key}?seconds=${timeRange.value}`);
    if (history) cards.get(key)?.showHistory(history);
  }));
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
    setText(connectionError, "");
  } catch (error) {
    setText(connectionError, `No answer from the autoscaler (${error.message}); trying again.`);
  }
  document.body.classList.toggle("stale", Boolean(connectionError.textContent));
  setTimeout(poll, POLL_MS);
}

function setTheme(name) {
  if (name) document.documentElement.dataset.theme = localStorage.theme = name;
}

themeButton.addEventListener("click", () => {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((document.documentElement.dataset.theme ?? systemTheme) === "dark" ? "light" : "dark");
});
for (const [control, event] of [[themeButton, "click"], [filterInput, "input"], [timeRange, "change"]]) {
  control.addEventListener(event, () => refresh().catch(() => {}));  // the next poll reports an error
}
setTheme(localStorage.theme);
poll();
