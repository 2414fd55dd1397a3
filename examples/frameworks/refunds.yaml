policy_set: refunds

policies:
  - policy_id: known_tools
    target: action.name == 'refund'
    effect: ALLOW

  - policy_id: refund_limit
    description: At most 500 a refund.
    target: action.name == 'refund'
    conditions:
      - action.params.amount <= 500
    effect: DENY
