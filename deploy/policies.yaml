policy_set: example

policies:
  - policy_id: support_tools
    description: The agent may give refunds, and nothing else.
    target: action.name == 'refund'
    effect: ALLOW

  - policy_id: refund_limit
    description: A refund is at most 500.
    target: action.name == 'refund'
    conditions:
      - action.params.amount > 0 && action.params.amount <= 500
    effect: DENY
