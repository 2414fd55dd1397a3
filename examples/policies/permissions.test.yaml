cases:
  - {name: anyone reads an order, call: get_order, expect: ALLOW}
  - {name: an unlisted tool is denied, call: drop_database, expect: DENY, fired: [execproof.not_allowed]}
  - name: staff invoice through the billing agent
    agent: billing
    user: {id: u1, groups: [staff]}
    call: send_invoice
    expect: ALLOW
  - name: another agent may not
    agent: support
    user: {id: u1, groups: [staff]}
    call: send_invoice
    expect: DENY
  - {name: nor a user with no groups, agent: billing, user: {id: u2}, call: send_invoice, expect: DENY}
