// One service's four charts, on one time axis.

import { clock, duration, element, number } from "./format.js";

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
    whole: true,
    lines: [
      { key: "ready", label: "ready", colour: "green", stepped: true, filled: true },
      { key: "desired", label: "desired", colour: "amber", stepped: true, dashed: true },
    ],
  },
  {
    title: () => "Queue",
    whole: true,
    lines: [{ key: "waiting", label: "waiting", colour: "amber", filled: true }],
  },
  {
    title: () => "Time to first token",
    show: duration,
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

function options(chart, width, group) {
  const show = chart.show ?? number;
  const axis = {
    stroke: () => colour("faint"),
    grid: { stroke: () => colour("rule"), width: 1 },
    ticks: { show: false },
    font: "11px system-ui, sans-serif",
  };
  const times = (plot, ticks, index, space, stepS) => ticks.map((at) => clock(at, stepS < 60));
  const wholeSteps = [1, 10, 100, 1e3, 1e4].flatMap((scale) => [scale, 2 * scale, 5 * scale]);
  const least = chart.show ? 0.05 : 1;
  return {
    width,
    height: HEIGHT,
    cursor: { sync: { key: group }, drag: { x: false }, y: false },
    scales: { y: { range: (plot, low, high) => [0, Math.max(least, high ?? 0) * 1.12] } },
    axes: [
      { ...axis, grid: { show: false }, size: 26, space: 70, values: times },
      {
        ...axis,
        size: chart.show ? 54 : 36,
        values: (plot, ticks) => ticks.map(show),
        ...(chart.whole && { incrs: wholeSteps }),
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
        value: (plot, value, index, hovered) => show(hovered == null ? plot.data[index]?.at(-1) : value),
      })),
    ],
  };
}

export class Charts {
  constructor(parent, service, group) {
    this.plots = CHARTS.map((chart) => {
      const frame = parent.appendChild(element("div", "chart", element("h3", "", chart.title(service))));
      const plot = new uPlot(options(chart, frame.clientWidth, group), [[], ...chart.lines.map(() => [])], frame);
      const sizer = new ResizeObserver(() => plot.setSize({ width: frame.clientWidth, height: HEIGHT }));
      sizer.observe(frame);
      return { chart, plot, sizer };
    });
  }

  show(history) {
    for (const { chart, plot } of this.plots) {
      plot.setData([history.times_s, ...chart.lines.map((line) => history.series[line.key])]);
      plot.root.querySelectorAll(".u-marker").forEach((marker, index) => {
        if (index) marker.style.borderColor = colour(chart.lines[index - 1].colour);
      });
      if (plot.cursor.idx == null) plot.setLegend({ idx: null });
    }
  }

  remove() {
    for (const { plot, sizer } of this.plots) {
      sizer.disconnect();
      plot.destroy();
    }
  }
}
