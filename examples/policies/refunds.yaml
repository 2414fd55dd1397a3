# A parameter range, a limit that depends on the user, a daily total and an approval.
policy_set: refunds

counters:
  - name: user.refunded_today
    target: action.name == 'refund'
    add: action.params.amount
    per: context.user.id
    window: day
    timezone: Europe/Paris
    count: successes

policies:
  - policy_id: refunds_are_allowed
    target: action.name == 'refund'
    effect: ALLOW

  - policy_id: refund_limit
    description: At most 500 a refund (1000 for a VIP) and 2000 a day.
    owner: risk@example.com
    target: action.name == 'refund'
    conditions:
      - action.params.amount > 0
      - >-
        action.params.amount <=
        (has(context.user.level) && context.user.level == 'vip' ? 1000 : 500)
      - context.user.refunded_today + action.params.amount <= 2000
    effect: DENY
    on_violation: alert_to_slack(#risk)

  - policy_id: large_refunds_wait
    description: A person approves refunds above 750.
    target: action.name == 'refund'
    conditions:
      - action.params.amount <= 750
    effect: REQUIRE_APPROVAL
