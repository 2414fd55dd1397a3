# A rule on trial, a rule for one season, and an exception that outranks it.
policy_set: lifecycle
combine: priority

policies:
  - policy_id: any_tool
    effect: ALLOW
    priority: 1

  - policy_id: smaller_coupons
    mode: shadow
    owner: pricing@example.com
    rationale: Learn how many coupons a limit of 20 would stop before enforcing it.
    target: action.name == 'issue_coupon'
    conditions:
      - action.params.value <= 20
    effect: DENY

  - policy_id: year_end_freeze
    description: Prices do not change over the year's end.
    effective: 2039-12-20
    expires: 2040-01-03
    target: action.name == 'set_price'
    effect: DENY
    priority: 50

  - policy_id: incident_override
    target: action.name == 'set_price' && context.role == 'incident_lead'
    effect: ALLOW
    priority: 90
