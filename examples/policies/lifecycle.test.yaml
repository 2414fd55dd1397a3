cases:
  - name: a shadow policy reports and does not block
    steps:
      - {call: issue_coupon, params: {value: 20}, expect: ALLOW}
      - {call: issue_coupon, params: {value: 21}, expect: ALERT, fired: [smaller_coupons]}

  - name: the freeze and its exception
    steps:
      - {call: set_price, at: 2039-12-19T23:59:59Z, expect: ALLOW}
      - {call: set_price, after: 1s, expect: DENY}
      - {call: set_price, at: 2040-01-03, expect: ALLOW}
      - {call: set_price, at: 2040-01-02, context: {role: incident_lead}, expect: ALLOW}
