// The run's peak: all the processes of a machine together, against what --hostmem-fit allowed.

const TOTAL = { name: "all processes", colour: "blue", dash: "solid" };
const CAP = { name: "--hostmem-fit", colour: "vermilion", dash: "dash" };

function machineChart({ title, times, values, at, bytes, cap }) {
  const line = (series, x, y) => ({
    type: "scatter",
    mode: "lines",
    name: series.name,
    line: lineStyle(series),
    hoverinfo: "text",
    hovertext: y.map((value) => `${series.name} ${size(value)}`),
    x,
    y,
  });
  const drawn = chart(title, () => ({
    traces: [line(TOTAL, times, values), ...(cap ? [line(CAP, [0, times.at(-1)], [cap, cap])] : [])],
    legend: cap ? [TOTAL, CAP] : [TOTAL],
    layout: {
      height: 220,
      hovermode: "x",
      xaxis: axis({
        showgrid: false,
        zeroline: false,
        ticksuffix: " s",
        exponentformat: "none",
        title: { text: "time since the run began", font: { size: 12 } },
      }),
      yaxis: { ...sizeAxis(Math.max(bytes, cap ?? 0), 3), range: [0, Math.max(bytes, cap ?? 0) * 1.25] },
      annotations: [
        { text: size(bytes), x: at, y: bytes, ax: 0, ay: -18, arrowhead: 0, arrowcolor: colour("quiet") },
      ],
    },
  }));
  return [run.machines.length > 1 && note(title), drawn];
}

function startMachines() {
  if (run.machines.length) showWithCharts(byId("machine-charts"), ...run.machines.flatMap(machineChart));
}
