// Keeps the page up to date: fetches it again, and changes only what differs.
const main = document.getElementById("main");
const trouble = document.getElementById("trouble");
const SHORTEST_GAP = 120;
const THEIRS = "input:not([type=hidden]), textarea, select, .problem";
let timer, fetching, isWanted = false, shown = "", finishedAt = 0, took = 0;

const callbacks = {
  // What a person has typed, opened or been told stays, for as long as its form does.
  beforeNodeMorphed: (old, next) =>
    !(old.dataset?.version && old.dataset.version === next.dataset?.version) &&
    !(old.matches?.(THEIRS) && next.matches?.(THEIRS)),
  beforeAttributeUpdated: (name) => name !== "open" && name !== "aria-busy",
};

export async function refresh() {
  clearTimeout(timer);
  fetching?.abort(); // an older answer must never replace a newer one
  const own = (fetching = new AbortController());
  const began = performance.now();
  isWanted = false;
  try {
    const have = [...main.querySelectorAll("[data-version]")].map((part) => part.dataset.version);
    const headers = { "Saage-Have": have.join(" ") };
    const response = await fetch(location.href, { headers, signal: own.signal });
    if (response.ok) show(await response.text());
    say(response.ok ? "" : response.status === 401 ? "Signed out: reload" : await detail(response));
  } catch {
    if (own.signal.aborted) return;
    say("Reconnecting…");
  }
  fetching = undefined;
  finishedAt = performance.now();
  took = finishedAt - began;
  // A hidden tab goes on slowly, so that its title tells when a gate opens.
  timer = setTimeout(refresh, document.hidden ? 15000 : Math.max(main.dataset.refresh, 2 * took));
  if (isWanted) refreshSoon();
}

/** Something happened. However often that is, the server gets time to rest. */
export function refreshSoon() {
  isWanted = true;
  if (fetching) return;
  clearTimeout(timer);
  timer = setTimeout(refresh, finishedAt + Math.max(SHORTEST_GAP, 3 * took) - performance.now());
}

export function go(address, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", address);
  return refresh();
}

export function keepFresh() {
  timer = setTimeout(refresh, main.dataset.refresh);
  addEventListener("popstate", refresh);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}

export async function detail(response) {
  const body = await response.json().catch(() => ({}));
  return body.detail ?? `The server answered ${response.status} ${response.statusText}.`;
}

function show(html) {
  if (html === shown) return;
  shown = html;
  const page = new DOMParser().parseFromString(html, "text/html");
  document.title = page.title;
  Idiomorph.morph(main, page.getElementById("main"), { callbacks });
  main.dispatchEvent(new Event("refreshed"));
}

function say(text) {
  trouble.hidden = !text;
  trouble.textContent = text;
}
