cases:
  - name: the limit for one refund
    user: {id: u1}
    steps:
      - {call: refund, params: {amount: 500}, expect: ALLOW}
      - {call: refund, params: {amount: 500.01}, expect: DENY, fired: [refund_limit]}
      - {call: refund, params: {amount: "90"}, expect: DENY}
      - {call: refund, expect: DENY}

  - name: a VIP's large refund waits for a person
    user: {id: u1, level: vip}
    steps:
      - {call: refund, params: {amount: 900}, expect: REQUIRE_APPROVAL}
      - {call: refund, params: {amount: 900}, approved: true, expect: ALLOW}

  - name: the daily total is for each user and ends at midnight in Paris
    user: {id: u1}
    at: 2030-01-15T22:00:00Z
    steps:
      - {call: refund, params: {amount: 500}, fails: true, expect: ALLOW}
      - {call: refund, params: {amount: 500}, repeat: 4, expect: ALLOW}
      - {call: refund, params: {amount: 0.01}, new_trace: true, expect: DENY}
      - {call: refund, params: {amount: 500}, user: {id: u2}, expect: ALLOW}
      - {call: refund, params: {amount: 500}, user: {id: u1}, after: 1h, expect: ALLOW}

  - name: a total that is nearly used up
    user: {id: u1}
    counters: {user.refunded_today: 1999.9}
    call: refund
    params: {amount: 0.2}
    expect: DENY
