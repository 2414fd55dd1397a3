# A rule that Open Policy Agent decides. Run `opa run --server opa.rego` and set EXECPROOF_OPA.
policy_set: opa

counters:
  - {name: paid_today, target: action.name == 'pay', add: action.params.amount, window: day}

policies:
  - policy_id: any_tool
    effect: ALLOW

  - policy_id: treasury_rules
    description: The treasury's rules, kept in Rego.
    target: action.name == 'pay'
    opa: treasury/allow
    effect: DENY
