"use strict";
{
  const byId = (id) => document.getElementById(id);
  const { weights, means } = JSON.parse(byId("sliders").dataset.target);
  const [LEFT, RIGHT, TOP, WIDTH, FLOOR] = [-5, 10, 0.5, 700, 315];
  const sum = (values) => values.reduce((a, b) => a + b);
  const grid = (from, to, n) => Array.from({ length: n + 1 }, (_, i) => from + ((to - from) * i) / n);
  const logNormal = (x, mean, sd) => -0.5 * ((x - mean) / sd) ** 2 - Math.log(sd * Math.sqrt(2 * Math.PI));

  function logTarget(x) {
    const parts = weights.map((weight, k) => Math.log(weight) + logNormal(x, means[k], 1));
    const most = Math.max(...parts);
    return most + Math.log(sum(parts.map((part) => Math.exp(part - most))));
  }

  // The trapezoid rule over a standard normal.
  const NODES = grid(-8, 8, 400);
  const MASS = NODES.map((z) => (Math.exp(logNormal(z, 0, 1)) * 16) / 400);

  function terms(mean, sd) {
    const expected = sum(NODES.map((z, i) => MASS[i] * logTarget(mean + sd * z)));
    const entropy = 0.5 * Math.log(2 * Math.PI * Math.E * sd ** 2);
    return { expected, entropy, elbo: expected + entropy, kl: -expected - entropy };
  }

  const across = (x) => ((x - LEFT) / (RIGHT - LEFT)) * WIDTH;
  function outline(logDensity) {
    const points = grid(LEFT, RIGHT, 400).map((x) => [across(x), FLOOR * (1 - Math.exp(logDensity(x)) / TOP)]);
    return `M-5,${FLOOR} L${points.join(" ")} L${WIDTH + 5},${FLOOR}`;
  }

  const position = () => [byId("mean").valueAsNumber, byId("sd").valueAsNumber];
  const written = (value, digits) => value.toFixed(digits).replace("-", "−");

  function show() {
    const [mean, sd] = position();
    byId("gaussian").setAttribute("d", outline((x) => logNormal(x, mean, sd)));
    byId("mean-value").textContent = written(mean, 2);
    byId("sd-value").textContent = written(sd, 2);
    for (const [id, value] of Object.entries(terms(mean, sd))) byId(id).textContent = written(value, 3);
  }

  function move(mean, sd) {
    [byId("mean").value, byId("sd").value] = [mean, sd];
    show();
  }

  // One step to the best neighbour, each frame, until none is better.
  let frame;
  function climb() {
    const [mean, sd] = position();
    const steps = [0, -0.01, 0.01, -0.03, 0.03];
    const tries = steps.flatMap((a) => steps.map((b) => [mean + a, sd + b]));
    const heights = tries.map((each) => terms(...each).elbo);
    const best = heights.indexOf(Math.max(...heights));
    move(...tries[best]);
    if (best > 0) frame = requestAnimationFrame(climb);
  }

  function match() {
    const mean = sum(weights.map((weight, k) => weight * means[k]));
    move(mean, Math.sqrt(1 + sum(weights.map((weight, k) => weight * (means[k] - mean) ** 2))));
  }

  const on = (id, event, act) => byId(id).addEventListener(event, () => (cancelAnimationFrame(frame), act()));
  on("mean", "input", show);
  on("sd", "input", show);
  on("climb", "click", climb);
  on("match", "click", match);
  byId("target").setAttribute("d", outline(logTarget));
  byId("ticks").innerHTML = grid(-4, 8, 6)
    .map((x) => `<text x="${across(x)}" y="${FLOOR + 18}">${written(x, 0)}</text>`)
    .join("");
  show();
}
