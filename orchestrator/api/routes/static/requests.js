// Calls to the API, and the part of the address after the # that says what the page shows.

class Locked extends Error {}

// A number here holds 53 bits and a seed has 63, so a seed is read as text.
const parse = (text) => JSON.parse(text.replace(/(?<=[{,]"seed":)\d+(?=[,}])/g, '"$&"'));

// Throws an error whose message can be shown as it is.
async function get(path, query, signal = AbortSignal.timeout(10_000)) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const address = query ? `${path}?${new URLSearchParams(query)}` : path;
  const response = await fetch(address, { headers, cache: "no-store", signal }).catch(() => null);
  if (!response) throw new Error("the API does not answer");
  if (response.status === 401) throw new Locked("the fleet needs its key");
  const body = await response.text().then(parse).catch(() => null);
  if (response.ok && body) return body;
  throw new Error(body?.error?.message ?? body?.error_message ?? `the API answered ${response.status}`);
}

// A place looks like #samples?version=400&id=…, so that it can be bookmarked and the Back button works.
const showsSamples = () => location.hash.startsWith("#samples");
const showsEpisodes = () => place().get("show") === "episodes";
const NOTHING_OPEN = { id: null, turns: null, session: null, beside: null };
const place = () => new URLSearchParams(location.hash.replace(/^[^?]*/, ""));

// Returns the present place with some parameters replaced. Each value is a text, a list of them or null.
function placeWith(changes) {
  const query = place();
  for (const [name, values] of Object.entries(changes)) {
    query.delete(name);
    for (const value of [values].flat()) if (value !== null && value !== "") query.append(name, value);
  }
  return `#samples?${query}`;
}

const link = (className, changes, ...children) => Object.assign(element("a", className, ...children), { href: placeWith(changes) });

// A change of filters closes the rollout that was open, unless it names another.
function filterBy(changes) {
  location.hash = placeWith({ ...NOTHING_OPEN, ...changes });
}

// Returns a function that runs `work` with a signal, and first aborts the run before. So a late reply is never shown.
function latestOnly(work) {
  let controller = null;
  return (...parameters) => {
    controller?.abort();
    controller = new AbortController();
    return work(controller.signal, ...parameters);
  };
}
