cases:
  - name: only a verification that succeeded counts, for its own session
    session: s1
    steps:
      - {call: change_address, expect: DENY}
      - {call: verify_identity, fails: true}
      - {call: change_address, expect: DENY}
      - {call: verify_identity}
      - {call: change_address, new_trace: true, expect: ALLOW}
      - {call: change_address, session: s2, expect: DENY}

  - name: browsing ends mail for that trace
    steps:
      - {call: send_email, expect: ALLOW}
      - {call: browse}
      - {call: send_email, expect: DENY}
      - {call: send_email, new_trace: true, expect: ALLOW}
