// Work that takes time, and ends when its page is left.

export function sleep(milliseconds, signal) {
  return new Promise((resolve, reject) => {
    setTimeout(() => (signal?.aborted ? reject(signal.reason) : resolve()), milliseconds);
  });
}

export function isAbort(error) {
  return error.name === "AbortError";
}

/** A function that gives a new signal each time, and aborts the one that it gave before. */
export function newestOnly(signal) {
  let current;
  return () => {
    current?.abort();
    current = new AbortController();
    return AbortSignal.any([signal, current.signal]);
  };
}

/** Repeats `work`, never twice at once, while the tab is in view. */
export async function poll(seconds, signal, work, onError = () => {}) {
  while (!signal.aborted) {
    try {
      await sleep(seconds * 1000, signal);
      if (!document.hidden) await work();
    } catch (error) {
      if (!isAbort(error)) onError(error);
    }
  }
}
