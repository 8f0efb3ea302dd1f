// Renders one service's card: its state, figures, charts, replicas and decisions.

import { Charts } from "./charts.js";
import { element, formatBytes, formatDuration, formatNumber, formatTime, setItems, setText } from "./format.js";

const TONES = { ready: "good", pending: "busy", pulling: "busy", loading: "busy", failed: "bad", stalled: "bad" };

// Returns the text and the tone of the badge beside the service's name.
function stateBadge(service) {
  if (service.problem) return service.ready ? ["Degraded", "busy"] : ["Failing", "bad"];
  if (service.starting) return [service.ready ? "Scaling up" : "Starting", "busy"];
  return service.ready ? ["Serving", "good"] : ["At zero", ""];
}

function replicaItem(replica, shares) {
  const phase = replica.stalled ? "stalled" : replica.phase;
  const badge = element("span", "badge", phase);
  badge.dataset.tone = TONES[phase] ?? "";
  const item = element("li", "", badge, element("code", "", replica.id));
  let detail = [replica.engine, `revision ${replica.revision}`];
  if (phase === "pulling" && replica.total_bytes) {
    const bar = Object.assign(element("progress", ""), { max: replica.total_bytes, value: replica.pulled_bytes });
    item.append(bar);
    detail = [`${formatBytes(replica.pulled_bytes)} of ${formatBytes(replica.total_bytes)}`];
  } else if (["ready", "draining", "stalled"].includes(phase)) {
    detail.unshift(`${replica.running} running`);
  }
  const share = shares.find(({ revision }) => revision === replica.revision);
  if (share && shares.length > 1) detail.push(`${share.percent}% of traffic`);
  item.append(element("span", "detail", replica.cause || replica.pull_wait || detail.filter(Boolean).join(" · ")));
  return item;
}

function decisionItem(decision) {
  const change = decision.from == null ? `${decision.to}` : `${decision.from} → ${decision.to}`;
  return element("li", "", element("time", "", formatTime(decision.time_s)), element("strong", "", change), element("span", "", decision.reason));
}

// The problem has a box of its own, so it is cut from the reason that quotes it.
function reasonWithoutProblem({ reason, problem }) {
  return problem ? reason.replace(`; ${problem}`, "") : reason;
}

function orPlaceholder(items, text) {
  return items.length ? items : [element("li", "detail", text)];
}

export class ServiceCard {
  constructor(parent, key, service) {
    this.root = document.getElementById("service").content.firstElementChild.cloneNode(true);
    this.root.dataset.service = key;
    parent.append(this.root);
    this.charts = new Charts(this.find(".charts"), service, key);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  setFigure(name, value, note) {
    setText(this.find(`[data-figure=${name}]`), value);
    setText(this.find(`[data-note=${name}]`), note);
  }

  showStatus(service) {
    const [state, tone] = stateBadge(service);
    const unit = service.scale_metric === "rps" ? "a second" : "at once";
    setText(this.find("h2"), this.root.dataset.service.replace(/^default\//, ""));
    setText(this.find(".state"), state);
    this.find(".state").dataset.tone = tone;
    setText(this.find(".terms"), [
      `model ${service.served_name}`,
      `${service.min_replicas} to ${service.max_replicas} replicas`,
      `target ${service.scale_target} ${unit}`,
    ].join(" · "));
    setText(this.find(".reason"), reasonWithoutProblem(service));
    setText(this.find(".problem"), service.problem);
    this.find(".problem").hidden = !service.problem;
    this.setFigure("ready", service.ready, `${service.desired} desired, ${service.starting} starting, ${service.draining} draining`);
    this.setFigure("running", service.running, `${service.queued} in the queue`);
    const replicas = service.replicas.map((replica) => replicaItem(replica, service.traffic));
    setItems(this.find(".replicas"), orPlaceholder(replicas, "None"));
    setItems(this.find(".notes"), service.notes.map((note) => element("li", "", note)));
  }

  showHistory(history) {
    const { replica_hours: used, fixed_replica_hours: fixed, series } = history;
    const saved = used < fixed ? `${Math.round(100 * (1 - used / fixed))}% less than ` : "";
    this.setFigure("hours", formatNumber(used), `${saved}${formatNumber(fixed)} at a fixed maximum`);
    this.find("[data-figure=hours]").title = `Since ${new Date(history.since_s * 1000).toLocaleString()}`;
    const p95S = series.first_token_p95_s.at(-1);
    this.setFigure("first", formatDuration(series.first_token_p50_s.at(-1)), p95S == null ? "no recent streams" : `median; 95% within ${formatDuration(p95S)}`);
    setItems(this.find(".decisions"), orPlaceholder(history.decisions.map(decisionItem), "None yet"));
    this.charts.show(history);
  }

  remove() {
    this.charts.remove();
    this.root.remove();
  }
}
