// Draws one service's four charts, which share a time axis and a cursor.

import { element, formatDuration, formatNumber, formatTime } from "./format.js";

const HEIGHT = 170;
const CHARTS = [
  {
    title: (service) => (service.scale_metric === "rps" ? "Requests a second" : "Concurrency"),
    lines: [
      { key: "load", label: "load", colour: "blue", filled: true },
      { key: "capacity", label: "target", colour: "green", stepped: true, dashed: true },
    ],
  },
  {
    title: () => "Replicas",
    integerTicks: true,
    lines: [
      { key: "ready", label: "ready", colour: "green", stepped: true, filled: true },
      { key: "desired", label: "desired", colour: "amber", stepped: true, dashed: true },
    ],
  },
  {
    title: () => "Queue",
    integerTicks: true,
    lines: [{ key: "waiting", label: "waiting", colour: "amber", filled: true }],
  },
  {
    title: () => "Time to first token",
    format: formatDuration,
    minTop: 0.05,
    axisWidth: 54,
    lines: [
      { key: "first_token_p50_s", label: "median", colour: "blue" },
      { key: "first_token_p95_s", label: "95th", colour: "violet" },
    ],
  },
];

// A canvas cannot read CSS variables, so an element resolves them for the current theme.
const swatch = document.body.appendChild(Object.assign(element("i", ""), { hidden: true }));
function colour(name, opacity = 1) {
  swatch.style.color = `var(--${name})`;
  return getComputedStyle(swatch).color.replace("rgb(", "rgba(").replace(")", `, ${opacity})`);
}

// Returns uPlot's options for a chart. Charts with the same `syncKey` move their cursors together.
function plotOptions(chart, width, syncKey) {
  const { format = formatNumber, minTop = 1, axisWidth = 36 } = chart;
  const axis = {
    stroke: () => colour("faint"),
    grid: { stroke: () => colour("rule"), width: 1 },
    ticks: { show: false },
    font: "11px system-ui, sans-serif",
  };
  const timeLabels = (plot, ticks, index, space, stepS) => ticks.map((timeS) => formatTime(timeS, stepS < 60));
  const integerSteps = [1, 10, 100, 1e3, 1e4].flatMap((scale) => [scale, 2 * scale, 5 * scale]);
  return {
    width,
    height: HEIGHT,
    cursor: { sync: { key: syncKey }, drag: { x: false }, y: false },
    scales: { y: { range: (plot, low, high) => [0, Math.max(minTop, high ?? 0) * 1.12] } },
    axes: [
      { ...axis, grid: { show: false }, size: 26, space: 70, values: timeLabels },
      {
        ...axis,
        size: axisWidth,
        values: (plot, ticks) => ticks.map(format),
        ...(chart.integerTicks ? { incrs: integerSteps } : {}),
      },
    ],
    series: [
      {},
      ...chart.lines.map((line) => ({
        label: line.label,
        width: 1.75,
        stroke: () => colour(line.colour),
        fill: line.filled ? () => colour(line.colour, 0.13) : undefined,
        dash: line.dashed ? [5, 4] : undefined,
        paths: line.stepped ? uPlot.paths.stepped({ align: 1 }) : undefined,
        points: { show: false },
        value: (plot, value, index, hovered) => format(hovered == null ? plot.data[index]?.at(-1) : value),
      })),
    ],
  };
}

export class Charts {
  constructor(parent, service, syncKey) {
    this.plots = CHARTS.map((chart) => {
      const frame = parent.appendChild(element("div", "chart", element("h3", "", chart.title(service))));
      const noData = [[], ...chart.lines.map(() => [])];
      const plot = new uPlot(plotOptions(chart, frame.clientWidth, syncKey), noData, frame);
      const resizeObserver = new ResizeObserver(() => plot.setSize({ width: frame.clientWidth, height: HEIGHT }));
      resizeObserver.observe(frame);
      return { chart, plot, resizeObserver };
    });
  }

  show(history) {
    for (const { chart, plot } of this.plots) {
      plot.setData([history.times_s, ...chart.lines.map((line) => history.series[line.key])]);
      plot.root.querySelectorAll(".u-marker").forEach((marker, index) => {
        // The first marker is that of the time axis.
        if (index > 0) marker.style.borderColor = colour(chart.lines[index - 1].colour);
      });
      if (plot.cursor.idx == null) plot.setLegend({ idx: null });
    }
  }

  remove() {
    for (const { plot, resizeObserver } of this.plots) {
      resizeObserver.disconnect();
      plot.destroy();
    }
  }
}
