// The JSON API, and who is signed in.

export const session = { name: "", roles: [], csrf: "" };

export function can(role) {
  return session.roles.includes(role);
}

/** A URL with its parameters, leaving out the empty ones. */
export function link(path, parameters = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(parameters)) {
    for (const item of [value].flat()) if (item || item === 0) query.append(name, item);
  }
  return query.size ? `${path}?${query}` : path;
}

async function request(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch (error) {
    throw options.signal?.aborted
      ? error
      : new Error("The server does not answer. Is `execproof serve` running?");
  }
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  const { error } = await response.json().catch(() => ({ error: `the server answered ${response.status}` }));
  throw Object.assign(new Error(error), { status: response.status });
}

export async function get(path, parameters, signal) {
  return (await request(link(`/api${path}`, parameters), { signal })).json();
}

/** For suggestions, which are a convenience: the page works without them. */
export function suggest(path, parameters, signal, use) {
  get(path, parameters, signal).then(use, () => {});
}

export async function send(method, path, body, signal) {
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": session.csrf };
  return (await request(`/api${path}`, { method, headers, body: JSON.stringify(body), signal })).json();
}

/** Fetched first, so that a refusal is shown and not saved as the file. */
export async function download(path) {
  const response = await request(`/api${path}`, {});
  const anchor = document.createElement("a");
  anchor.download = response.headers.get("Content-Disposition").match(/"(.*)"/)[1];
  anchor.href = URL.createObjectURL(await response.blob());
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
}
