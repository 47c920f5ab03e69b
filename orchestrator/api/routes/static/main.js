// Polls the API, asks for the key and switches between the two views.

const INTERVAL_MS = 1000;

let healthDue = 0;

function announce(state, problem, detail) {
  setText("state", detail ? `${state} (${detail})` : state);
  setText("problem", problem ?? "");
  byId("state").className = badge(state).className;
  byId("problem").hidden = !problem;
  byId("fleet").classList.toggle("stale", state === "unreachable");
  document.title = `Regatta: ${state}`;
}

function showPlace() {
  document.body.dataset.view = showsSamples() ? "samples" : "fleet";
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.dataset.view === document.body.dataset.view;
  hideTip();
  drawPlots();
  if (!showsSamples()) return;
  byId("samples-tab").href = location.hash;
  showSamples();
}

function askForKey(refused) {
  sessionStorage.removeItem("key");
  announce("locked", refused ? "The fleet refused that key." : null);
  byId("fleet").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

async function refresh() {
  let fleet;
  try {
    fleet = await get("v1/overview");
  } catch (error) {
    if (error instanceof Locked) return askForKey(sessionStorage.getItem("key") !== null);
    before = null;
    announce("unreachable", `The fleet is unreachable: ${error.message}`);
  }
  setTimeout(refresh, INTERVAL_MS);
  if (!fleet) return;
  announce(fleet.state, fleet.problem, fleet.state === "paused" && fleet.pause_mode);
  showFleet(fleet);
  showGaps(fleet.archive);
  if (byId("fleet").hidden) showPlace();
  byId("fleet").hidden = false;
  // The plots come from the archive's disk, which may be slow, so the next poll does not wait for them.
  if (fleet.archive.max_bytes && performance.now() >= healthDue) {
    healthDue = Infinity;
    if (await followHealth()) noteNewRollouts();
    healthDue = performance.now() + HEALTH_INTERVAL_MS;
  }
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  refresh();
});
addEventListener("hashchange", () => byId("fleet").hidden || showPlace());
refresh();
