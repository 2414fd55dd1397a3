# `opa` stands in for the server's answer. Leave it out to ask the server in EXECPROOF_OPA.
cases:
  - {name: OPA agrees, call: pay, params: {amount: 5}, opa: {treasury/allow: true}, expect: ALLOW}
  - {name: OPA refuses, call: pay, params: {amount: 5}, opa: {treasury/allow: false}, expect: DENY}
