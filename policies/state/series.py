"""One key's total and its additions, in memory."""

from bisect import insort
from collections import deque

import msgspec

from execproof.policies.state.base import Change, Reading, without

NEVER = 1 << 62  # later than any time, and earlier when negative


class Series(msgspec.Struct, gc=False):
    head: Reading = Reading()
    owner: str = ""
    expires: int = 0
    additions: dict[str, tuple[str, int | None]] = {}  # by action: its entry, and its time if it can lapse
    window: deque[tuple[int, str, str]] | None = None  # their time, action and entry, oldest first
    # Older additions may be on disk. Of those:
    returned: set[str] = set()  # these actions' were given back,
    lapsed_to: int = -NEVER  # those up to this time have lapsed,
    loaded_to: int = -NEVER  # and those up to this time are in `window`.

    def read(self, action_id: str, since: int | None) -> Reading:
        head = self.head
        total, addition = head.total, self.additions.get(action_id)
        if since is not None and self.window and self.window[0][0] <= since:
            lapsed = []
            for time, _, entry in self.window:
                if time > since:
                    break
                lapsed.append(entry)
            total = without(total, lapsed)
        elif addition is None:
            return head
        return Reading(head.ordinal, total, addition[0] if addition else "", head.filed)

    def admits(self, change: Change) -> bool:
        head = self.head
        return head.ordinal == change.ordinal and (head.total == change.before or change.since is not None)

    def apply(self, change: Change, action_id: str, now: int) -> None:
        self.head = Reading(change.ordinal + 1, change.total, "", True)
        if not change.ordinal:
            self.owner = change.owner
        if change.expires > self.expires:
            self.expires = change.expires
        if not change.entry:
            self.additions.pop(action_id, None)
            self.returned.add(action_id)
            if self.window:
                self.window = deque(item for item in self.window if item[1] != action_id)
        elif change.since is None:
            self.additions[action_id] = change.entry, None
        else:
            window = self.window = self.window or deque()
            while window and window[0][0] <= change.since:
                self.additions.pop(window.popleft()[1], None)
            if change.since > self.lapsed_to:
                self.lapsed_to = change.since
            self.additions[action_id] = change.entry, now
            if window and window[-1][0] >= now:  # threads and processes read the clock before they queue
                insort(window, (now, action_id, change.entry))
            else:
                window.append((now, action_id, change.entry))
